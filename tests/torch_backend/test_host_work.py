"""What keeps a step's Python short changes nothing that anyone can see."""

import keras
import numpy as np
import pytest
import torch
from keras import layers
from models import Norm, conv, functional, nested, residual, shared, twins
from support import (
    LOSS,
    assert_close,
    forward_backward,
    images,
    norm_rows,
    normal,
    residual_network,
    route_of,
)

from keras_fastnorm import convert, revert
from keras_fastnorm.compat import walks
from keras_fastnorm.graph import compiler, reading

X = normal((3, 8, 8, 3))


def assert_alike(model, stock, x=X, tolerance=1e-5, training=True):
    passes = (forward_backward(each, [x], training=training) for each in (model, stock))
    assert_close(*passes, tolerance)


def biased():
    def body(x):
        x = layers.Conv2D(4, 3, 2, "same", bias_initializer="random_normal", name="conv")(x)
        x = layers.ReLU()(Norm(name="norm", momentum=0.5)(x))
        return Norm()(layers.Conv2D(5, 1, bias_initializer="ones")(x))

    return functional(body)


@pytest.mark.parametrize("make", [residual, shared, nested, biased])
def test_a_program_is_compiled_once_for_each_shape_and_mode(route, make, monkeypatch):
    model, stock = twins(make)
    convert(model)
    # Stock's gradient of a bias before a norm is its rounding error, where ours is zero.
    tolerance = 1e-4 if make is biased else 1e-5
    calls = [(X, True), (X, False), (X[:2], True)]
    for x, training in calls * 2:  # Keras sets an attribute or two in a first call
        assert_alike(model, stock, x, tolerance, training)
    monkeypatch.setattr(compiler, "compile_calls", None)
    monkeypatch.setattr(reading, "read_layer", None)
    for x, training in calls:
        assert_alike(model, stock, x + 1, tolerance, training)
    assert {row.route for row in norm_rows(model)} == {route}


CHANGES = {
    "momentum": lambda m: setattr(m.get_layer("norm"), "momentum", 0.1),
    "frozen": lambda m: setattr(m.get_layer("norm"), "trainable", False),
    "strides": lambda m: setattr(m.get_layer("conv"), "strides", (1, 1)),
    "no bias": lambda m: setattr(m.get_layer("conv"), "use_bias", False),
    "activation": lambda m: setattr(m.get_layer("conv"), "activation", keras.activations.tanh),
    "weights": lambda m: m.set_weights([w + 0.1 for w in m.get_weights()]),
    "hook": lambda m: m.get_layer("norm").register_forward_hook(lambda _, x, y: y * 2),
    "lora": lambda m: m.get_layer("conv").enable_lora(
        2, a_initializer="ones", b_initializer="ones"
    ),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_reaches_a_program_that_has_been_compiled(change):
    model, stock = twins(biased)
    convert(model)
    for step in range(6):
        if step == 3:
            change(model), change(stock)
        assert_alike(model, stock, tolerance=1e-4)


def test_a_route_that_is_forced_later_is_taken(monkeypatch):
    model = convert(biased())
    for route in ("framework", "framework", "framework", "portable"):
        monkeypatch.setenv("KERAS_FASTNORM_ROUTE", route)
        model(X, training=True)
        assert route_of(model.get_layer("norm")) == route


def test_a_later_layer_sees_the_new_moving_statistics():
    def make():
        norm = Norm(momentum=0.5)
        look = layers.Lambda(lambda x: x + norm.moving_mean.value.detach(), lambda shape: shape)
        return functional(lambda x: look(layers.MaxPooling2D()(norm(x))))

    model, stock = twins(make)
    assert_alike(convert(model), stock)


def test_the_moving_statistics_move_though_a_later_layer_fails():
    model, stock = twins(lambda: functional(lambda x: layers.Reshape((256,))(Norm()(conv()(x)))))
    for each in (convert(model), stock):
        each.layers[-1].call = None
        with pytest.raises(TypeError):
            each(X, training=True)
    assert_close(model.weights, stock.weights)


@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
def test_a_bias_before_a_norm_gets_zeros_of_its_own(framework_route, policy):
    keras.config.set_dtype_policy(policy)
    model = convert(biased())
    biases = [w.value for w in model.weights if w.name == "bias"]
    loss = model(X, training=True).float().sin().sum()
    loss.backward(retain_graph=True)
    biases[0].grad += 1
    loss.backward()
    assert_close([bias.grad for bias in biases], [np.ones(4), np.zeros(5)], 0)


@pytest.mark.parametrize("kind", [layers.Conv2D, layers.DepthwiseConv2D])
@pytest.mark.parametrize("size", [1, 2, 3, (1, 4)])
@pytest.mark.parametrize("strides", [1, 2, 3])
@pytest.mark.parametrize("padding", ["same", "valid"])
def test_convolutions(framework_route, kind, size, strides, padding):
    def make():
        options = {"strides": strides, "padding": padding, "bias_initializer": "ones"}
        arguments = (5, size) if kind is layers.Conv2D else (size,)
        inputs = keras.Input((7, 8, 3))
        padded = layers.ZeroPadding2D(((1, 0), (2, 2)))(inputs)
        layer = kind(*arguments, name="conv", **options)
        return keras.Model(inputs, [layer(inputs), layer(padded)])

    model, stock = twins(make)
    assert_alike(convert(model), stock, X[:, :7])
    assert route_of(model.get_layer("conv")) == "framework"


def test_the_walks_are_keras_own():
    class OwnWeights(layers.Dense):
        weights = property(lambda self: [self.kernel])

    inner, last = nested(), OwnWeights(2)
    model = keras.Sequential([keras.Input((8, 8, 3)), inner, last])
    inner.layers[1].trainable = False
    for layer in (model, inner, shared()):
        for options in ({}, {"include_self": False}, {"recursive": False}):
            assert walks.flatten(layer, **options) == layer._flatten_layers(**options)
        ours, stock = walks.trainable_weights(layer), layer.trainable_weights
        assert list(map(id, ours)) == list(map(id, stock))


def test_steps_follow_what_is_trainable_and_regularized():
    results = []
    for prepare in (convert, lambda m: m, lambda m: revert(convert(m))):
        model = prepare(residual_network(fused=False))
        model.compile("sgd", LOSS)
        losses = [model.train_on_batch(*images())]
        model.get_layer("a1_conv").trainable = False
        model.get_layer("b1_conv").kernel.regularizer = keras.regularizers.L2(0.1)
        losses += [model.train_on_batch(*images()) for _ in range(2)]
        results.append((losses, model.get_weights()))
        model.zero_grad()
        assert all(parameter.grad is None for parameter in model.parameters())
    assert_close(results[0], results[1])
    assert_close(results[2], results[1], 0)


def test_torch_autocast():
    model, stock = twins(residual)
    convert(model)(X), model(X)
    with torch.autocast(model.weights[0].value.device.type, torch.bfloat16):
        assert_close(model(X), stock(X))
