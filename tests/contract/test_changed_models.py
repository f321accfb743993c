"""A model that changes after `convert`, or that someone watches, behaves as a stock one would."""

import functools

import keras
import pytest
from keras import layers
from models import Norm, conv, functional, residual, subclassed, twins
from support import (
    BACKEND,
    BEST_ROUTE,
    LOSS,
    assert_close,
    forward_backward,
    images,
    norm_rows,
    normal,
    printed,
)

from keras_fastnorm import FastNormCallback, FusedOptimizer, convert, optimizers, report, revert
from keras_fastnorm.ops import kernels

X = normal((3, 8, 8, 3))


def assert_alike(model, stock):
    assert_close(*(forward_backward(m, [X], training=True) for m in (model, stock)))
    for each in (model, stock):
        each.predict_function = None  # a trace made before a change ignores it, in stock too
    assert_close(*(m.predict(X, verbose=0) for m in (model, stock)))


def used_twins(make):
    """The converted one has made its plan."""
    model, stock = twins(make, exact=True)
    assert_alike(convert(model), stock)
    return model, stock


def row(model, name):
    return next(row for row in report(model).layers if row.layer == name)


def unit():
    def body(x):
        x = layers.ZeroPadding2D(1, name="pad")(layers.Conv2D(16, 3, name="conv")(x))
        x = layers.DepthwiseConv2D(3, name="depthwise", use_bias=False)(x)
        return layers.LeakyReLU(name="leaky")(layers.ReLU(name="relu")(Norm(name="norm")(x)))

    model = functional(body)
    model.get_layer("conv").bias.assign(normal(16))
    return model


CHANGES = [
    ("conv", "dilation_rate", (2, 2)),
    ("conv", "strides", (2, 1)),
    ("conv", "padding", "same"),
    ("conv", "use_bias", False),
    ("conv", "activation", keras.activations.tanh),
    ("conv", "trainable", False),
    ("depthwise", "dilation_rate", (2, 2)),
    ("depthwise", "strides", (2, 2)),
    ("depthwise", "padding", "same"),
    ("pad", "padding", ((0, 2), (1, 0))),
    ("norm", "epsilon", 0.5),
    ("norm", "momentum", 0.25),
    ("norm", "center", False),
    ("norm", "scale", False),
    ("norm", "trainable", False),
    ("relu", "max_value", 0.5),
    ("relu", "negative_slope", 0.5),
    ("relu", "threshold", 0.5),
]


@pytest.mark.parametrize(("name", "attribute", "value"), CHANGES)
@pytest.mark.slow_on("jax")
def test_an_attribute_changed_after_convert(name, attribute, value):
    model, stock = used_twins(unit)
    for each in (model, stock):
        setattr(each.get_layer(name), attribute, value)
    assert_alike(model, stock)
    assert row(model, "norm").route == BEST_ROUTE


def test_a_layer_that_changes_the_next_ones_in_mid_call():
    class Meddler(layers.Layer):
        def call(self, x):
            self.meddle()
            return x

    def make():
        meddler, relu = Meddler(name="meddler"), layers.ReLU(name="relu")
        meddler.meddle = lambda: None
        return functional(lambda x: relu(Norm()(meddler(x))))

    model, stock = used_twins(make)
    for each in (model, stock):
        relu = each.get_layer("relu")
        each.get_layer("meddler").meddle = functools.partial(setattr, relu, "max_value", 0.5)
    assert_alike(model, stock)


def halved(call, seen):
    @functools.wraps(call)
    def wrapper(*args, **kwargs):
        seen.append(call(*args, **kwargs))
        return seen[-1] / 2

    return wrapper


@pytest.mark.parametrize("name", ["conv", "pad", "depthwise", "norm", "relu"])
@pytest.mark.parametrize("first", ["convert", "wrap"])
@pytest.mark.crossed
@pytest.mark.slow_on("jax")
def test_a_wrapped_call_sees_the_output_counts_and_stays(name, first):
    model, stock = used_twins(unit) if first == "convert" else twins(unit, exact=True)
    seen = [], []
    for each, own in zip((model, stock), seen, strict=True):
        each.get_layer(name).call = halved(each.get_layer(name).call, own)
    wrapper = model.get_layer(name).call
    assert_close(convert(model)(X, training=True), stock(X, training=True))
    assert_close(*seen)
    assert_alike(model, stock)
    assert revert(model).get_layer(name).call is wrapper
    assert_alike(model, stock)
    assert {row.route for row in report(model).layers} == {"stock"}


def test_a_wrapped_layer_in_a_subclassed_call():
    model, stock = used_twins(subclassed)
    for each in (model, stock):
        each.norm.call, each.block.add.call = (
            halved(layer.call, []) for layer in (each.norm, each.block.add)
        )
    assert_alike(model, stock)


@pytest.mark.parametrize("cls", [Norm, layers.ReLU, layers.Conv2D, layers.DepthwiseConv2D])
def test_a_call_replaced_on_the_class(cls, monkeypatch):
    model, stock = used_twins(unit)
    monkeypatch.setattr(cls, "call", halved(cls.call, []))
    assert_alike(model, stock)
    assert any("has its own `call`" in row.reason for row in report(model).layers)


def test_layers_that_keep_tensors_in_lists():
    class Recording(keras.Layer):
        def build(self, shape):
            vars(self)["last"] = [None]

        def call(self, x):
            self.last[0] = x
            return x

    def make():
        penalized = layers.ReLU(activity_regularizer="l2")
        inner = functional(lambda x: layers.Dense(3)(Recording()(penalized(Norm()(x)))))
        inputs = keras.Input((8, 8, 3))
        return keras.Model(inputs, inner(inner(inner(inputs))))

    model, stock = twins(make)
    convert(model)
    for seed in range(2):
        assert_close(*(each(normal((2, 8, 8, 3), seed)) for each in (model, stock)))


def test_a_replaced_convolution_op():
    model, stock = used_twins(unit)
    for layer in (model.get_layer("conv"), stock.get_layer("conv")):
        layer.convolution_op = lambda x, k, op=layer.convolution_op: op(x, keras.ops.tanh(3 * k))
    assert_alike(model, stock)
    assert row(model, "conv").route == "stock"


def test_an_activity_regularizer_set_later():
    model, stock = used_twins(residual)
    for each in (model, stock):
        each.get_layer("last").activity_regularizer = keras.regularizers.L2()
        each(X, training=True)
    assert len(stock.losses) == 1
    assert_close(model.losses, stock.losses)


@pytest.mark.parametrize("attribute", ["momentum", "epsilon"])
def test_a_setting_that_is_a_variable(route, attribute):
    model, stock = twins(residual)
    variable = keras.Variable(0.5, trainable=False)
    for each in (convert(model), stock):
        vars(each.get_layer("stem"))[attribute] = variable
    for value in (0.5, 0.125):
        variable.assign(value)
        assert_close(*((m(X, training=True), m.get_weights()) for m in (model, stock)))


def test_the_report_gives_the_present_route(monkeypatch):
    model = convert(residual())
    model(X, training=True)
    revert(model)
    monkeypatch.setenv(kernels.VARIABLE, "portable")
    assert {row.route for row in norm_rows(convert(model))} == {"portable"}


@pytest.mark.skipif(BACKEND != "tensorflow", reason="elsewhere a frozen model stops training")
def test_a_critic_that_was_traced_and_then_frozen():
    def train(*callbacks):
        keras.utils.set_random_seed(0)
        x, y = images(8, classes=2)
        critic = keras.Sequential([keras.Input((8, 8, 3)), conv(), Norm(), layers.ReLU()])
        critic.add(layers.GlobalAveragePooling2D())
        critic.compile("sgd", LOSS)
        critic.train_on_batch(x, y)
        critic.trainable = False
        both = keras.Sequential([keras.Input((8, 8, 3)), layers.Conv2D(3, 1), critic])
        both.compile("sgd", LOSS)
        both.fit(x, y, callbacks=list(callbacks), shuffle=False, verbose=0)
        critic.train_on_batch(x, y)
        return both

    model, stock = train(FastNormCallback("float32")), train()
    assert_close(model.weights, stock.weights)
    assert "keeps the step that it traced" in printed(report(model))


def test_an_update_step_replaced_after_fusing():
    sides = []
    for optimizer in (FusedOptimizer(keras.optimizers.Lamb()), keras.optimizers.Lamb()):
        variable = keras.Variable(normal(5))
        optimizer.apply([keras.ops.ones(5)], [variable])
        optimizer.update_step = lambda g, v, rate: v.assign(v + g)
        optimizer.apply([keras.ops.ones(5)], [variable])
        sides.append((optimizer, variable))
    assert_close(sides[0][1], sides[1][1])
    assert optimizers.route_of(sides[0][0]).name == "portable"


def test_revert_keeps_a_policy_that_the_user_set_afterwards():
    model = unit()
    model.predict(X, callbacks=[FastNormCallback("mixed_bfloat16")], verbose=0)
    model.get_layer("relu").dtype_policy = "mixed_float16"
    policies = {layer.name: layer.dtype_policy.name for layer in revert(model).layers}
    assert policies.pop("relu") == "mixed_float16"
    assert set(policies.values()) == {"float32"}
