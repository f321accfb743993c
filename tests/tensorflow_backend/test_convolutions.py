"""Converted convolutions: our kernels, and inputs that are made again."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from models import Norm, chain_of_sums, every_kernel, functional, twins
from support import assert_close, forward_backward, normal
from tf_support import exact_moments, give_exact_moments, native, traced_ops

from keras_fastnorm import convert, report
from keras_fastnorm.backends.tensorflow import calls
from keras_fastnorm.native import kernels, library

X = normal((3, 8, 8, 3))


@pytest.mark.parametrize("seed", range(30))
def test_random_depthwise_layers(seed):
    rng = np.random.default_rng(seed)
    kernel, size = rng.integers(1, 6, 2).tolist(), rng.integers(5, 13, 2).tolist()
    zeros = rng.integers(0, 4, (2, 2)).tolist()
    options = {"padding": ["same", "valid"][seed % 2], "use_bias": seed % 3 == 0}
    options |= {"strides": int(rng.integers(1, 4)), "activation": [None, "tanh"][seed % 5 == 0]}
    x = normal((2, *size, int(rng.integers(1, 20))))

    def make():
        first = [keras.Input(x.shape[1:]), *[layers.ZeroPadding2D(zeros)] * (seed % 4 > 1)]
        return keras.Sequential([*first, layers.DepthwiseConv2D(kernel, **options)])

    model, stock = twins(make, exact=True)
    assert_close(*(forward_backward(m, [x]) for m in (convert(model), stock)))
    assert [row.route for row in report(model).layers] == ["native"] * len(model.layers)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({}, ""),  # the other cases can tell our kernel from TensorFlow's
        ({"dtype": "bfloat16"}, "no kernel for bfloat16"),
    ],
)
def test_other_depthwise_layers_run_tensorflows_kernel(options, reason):
    model, stock = twins(
        lambda: keras.Sequential([keras.Input(X.shape[1:]), layers.DepthwiseConv2D(3, **options)])
    )
    passes = (forward_backward(m, [X]) for m in (convert(model), stock))
    assert_close(*passes, 0 if reason else 1e-5)
    ops = traced_ops(lambda x: gradients(model, x), tf.TensorSpec(X.shape))
    assert (ops["DepthwiseConv2dNative"], len(native(ops))) == ((1, 0) if reason else (0, 3))
    assert report(model).layers[0][1:] == ("stock" if reason else "native", (), reason)


@pytest.fixture(params=[True, False], ids=["ours", "tensorflow's"])
def our_kernels(request, monkeypatch):
    """Both choices, whatever this CPU would get."""
    monkeypatch.setattr(kernels, "slower_product", lambda *_: "" if request.param else "a test")
    return request.param


@pytest.mark.parametrize("seed", range(15))
def test_random_dense_layers(seed, our_kernels):
    rng = np.random.default_rng(seed)
    kernel, strides = rng.integers(1, 6, 2).tolist(), rng.integers(1, 4, 2).tolist()
    options = {"padding": ["same", "valid"][seed % 2], "use_bias": seed % 3 > 0}
    filters, x = int(rng.integers(1, 40)), normal((2, *rng.integers(5, 13, 2), rng.integers(1, 20)))

    def make():
        layer = layers.Conv2D(filters, kernel, strides, activation="tanh", **options)
        return keras.Sequential([keras.Input(x.shape[1:]), Norm(), layer])

    model, stock = twins(make, exact=True)
    run = tf.function(gradients) if seed % 4 else gradients
    assert_close(*(run(m, tf.constant(x)) for m in (convert(model), stock)))
    # Traced, TensorFlow's kernels still get their input made again.
    other = ("framework" if seed % 4 else "stock", (), "a test")
    assert report(model).layers[1][1:] == (("native", (), "") if our_kernels else other)


@pytest.mark.parametrize("padding", ["same", "valid"])
def test_shapes_that_take_winograds_method(padding, our_kernels):
    x = normal((4, 19, 16, 17))

    def make():
        layer = layers.Conv2D(35, 3, padding=padding, bias_initializer="ones")
        return keras.Sequential([keras.Input(x.shape[1:]), layer])

    model, stock = twins(make, exact=True)
    assert_close(*(forward_backward(m, [x]) for m in (convert(model), stock)))


@pytest.mark.parametrize(
    ("isa", "arguments", "ours"),
    [
        ("avx512", (16, 3), True),
        ("avx512", (2, 1), True),
        ("avx512", (16, 5, 2), True),
        ("avx2", (16, 5), True),
        ("avx512", (15, 5), True),
        ("avx512", (15, 5, 2), False),
        ("avx2", (15, 3, 2), False),
        ("sse2", (16, 3), False),
    ],
)
def test_which_convolutions_take_our_kernels(isa, arguments, ours, monkeypatch):
    monkeypatch.setattr(library.Library, "isa", isa)
    model = convert(keras.Sequential([keras.Input(X.shape[1:]), layers.Conv2D(*arguments)]))
    ops = traced_ops(lambda x: gradients(model, x), tf.TensorSpec(X.shape))
    assert (ops["FastNorm:conv"], ops["Conv2D"]) == (ours, not ours)
    (row,) = report(model).layers
    assert (row.route, "kernels are" in row.reason) == (["stock", "native"][ours], not ours)


@pytest.mark.parametrize("traced", [False, True])
def test_low_rank_adapters_and_frozen_layers(traced, our_kernels):
    def make():
        model = mobile_block()
        model.get_layer("last").enable_lora(2, b_initializer="ones")
        for layer in model.layers[:-1]:
            layer.trainable = not isinstance(layer, layers.Conv2D | layers.DepthwiseConv2D)
        return model

    model, stock = twins(make)
    run = tf.function(gradients) if traced else gradients
    assert_close(*(run(m, tf.constant(X)) for m in (convert(model), stock)))


def test_a_kernel_larger_than_its_input_gets_keras_own_error():
    model = convert(keras.Sequential([keras.Input((None, None, 3)), layers.DepthwiseConv2D(3)]))
    with pytest.raises(ValueError, match=r"[Nn]egative"):
        tf.function(model)(X[:, :1])


def mobile_block():
    def body(x):
        x = layers.ZeroPadding2D(((0, 1), (0, 1)))(layers.Activation("silu")(Norm()(x)))
        x = Norm(name="second")(layers.DepthwiseConv2D(3, 2, use_bias=False)(x))
        return layers.Conv2D(5, 2, name="last")(layers.ReLU(name="relu")(x))

    return functional(body)


def gradients(model, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        loss = tf.reduce_sum(tf.sin(model(x, training=True)))
    return tape.gradient(loss, [x, *model.trainable_weights])


def penalty(model, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        loss = tf.reduce_sum(gradients(model, x)[0] ** 2)
    return tape.gradient(loss, [x, *model.trainable_weights])


def forward_mode(model, x):
    with tf.autodiff.ForwardAccumulator(x, tf.cos(x)) as accumulator:
        y = model(x, training=True)
    return accumulator.jvp(y)


def through_a_function(model, x):
    function = tf.function(lambda x: model(x, training=True))
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.sin(function(x)))
    return tape.gradient(loss, model.trainable_weights)


def jacobian(model, x):
    with tf.GradientTape(persistent=True) as tape:
        y = tf.reduce_sum(model(x, training=True), [1, 2, 3])
    return tape.jacobian(y, model.trainable_weights)


@pytest.mark.parametrize(
    "transform", [gradients, penalty, forward_mode, through_a_function, jacobian]
)
@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.crossed
def test_transformations(transform, traced, our_kernels):
    model, stock = twins(mobile_block, exact=True)
    if transform is penalty:
        give_exact_moments(*(layer for layer in stock.layers if isinstance(layer, Norm)))
    run = tf.function(transform) if traced else transform
    assert_close(*([run(m, tf.constant(X)), m.get_weights()] for m in (convert(model), stock)))


def in_a_branch(model, x):
    with tf.GradientTape() as tape:
        y = tf.cond(
            x[0, 0, 0, 0] < 100, lambda: model(x, training=True), lambda: x[..., :1] * tf.ones(4)
        )
        loss = tf.reduce_sum(tf.sin(y))
    return tape.gradient(loss, model.trainable_weights)


@pytest.mark.parametrize(
    ("transform", "traced"),
    [
        (penalty, True),
        (penalty, False),
        (forward_mode, True),
        (through_a_function, False),
        (in_a_branch, True),
    ],
)
def test_transformations_of_every_kernel(transform, traced, native_for_any_shape, monkeypatch):
    model, stock = twins(every_kernel, exact=True)
    run, x = tf.function(transform) if traced else transform, tf.constant(normal((2, 4, 4, 2)))
    if transform is in_a_branch:
        model, stock = twins(every_kernel)
    found = run(convert(model), x)
    monkeypatch.setattr(tf.nn, "moments", exact_moments)
    assert_close(found, run(stock, x), 1e-4)
    assert {row.route for row in report(model).layers} == {"native"}


def test_the_backward_pass_makes_each_input_again(our_kernels):
    model = convert(mobile_block())
    ops = traced_ops(lambda x: gradients(model, x), tf.TensorSpec((None, 8, 8, 3)))
    assert (ops["FastNormMove"], ops["FastNorm:batch_norm"]) == (2, 2 if our_kernels else 3)
    # Each convolution of ours takes the moments for the norm after it.
    assert ops["FastNorm:moments"] == (0 if our_kernels else 1)
    for name in ("conv", "conv_input_gradient", "conv_weight_gradient"):
        assert ops[f"FastNorm:{name}"] == (3 if our_kernels else 1)
    assert not native(traced_ops(model, tf.TensorSpec((None, 8, 8, 3))))


def test_every_second_sum_is_not_kept(native_for_any_shape):
    (model, stock), x = twins(chain_of_sums), tf.constant(X)
    convert(model)
    traced = tf.function(lambda x: gradients(model, x)).get_concrete_function(x)
    ops = traced.graph.get_operations()
    keys = (op.get_attr("key").decode() for op in ops if op.type == "FastNormCall")
    launches = (calls._launches[key] for key in keys)
    kept = [each.op.saves_output for each in launches if each.name == "batch_norm_backward"]
    assert kept[::2] == [True, False, True, False]
    assert_close(traced(x), gradients(stock, x))


# oneDNN's own convolution gives an empty batch the wrong shape.
@pytest.mark.parametrize("our_kernels", [True], indirect=True)
def test_an_empty_batch(our_kernels):
    results = gradients(convert(mobile_block()), tf.zeros((0, 8, 8, 3)))
    assert_close(results[1:], [tf.zeros_like(g) for g in results[1:]], 0)
