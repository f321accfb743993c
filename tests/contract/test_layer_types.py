"""Each type of layer that we run gives stock's results, and takes in the layers around it."""

import functools
from importlib import metadata

import keras
import numpy as np
import pytest
from keras import layers, ops
from models import Norm, twins
from support import BACKEND, assert_close, forward_backward, normal, randomize, to_numpy

from keras_fastnorm import convert, report

pytestmark = pytest.mark.usefixtures("native_for_any_shape")
SAME, BIAS = {"padding": "same"}, {"bias_initializer": "ones"}

# By the input's shape. The layers of a case run side by side, each after a norm and on the input.
CASES = {
    "1D": (
        (9, 4),
        lambda: [
            layers.Conv1D(5, 3, padding="causal", dilation_rate=2, **BIAS),
            layers.Conv1D(6, 4, 2, groups=2, activation="relu", **SAME),
            layers.DepthwiseConv1D(2, depth_multiplier=3, **BIAS),
            layers.SeparableConv1D(3, 3, 2, activation="tanh", **SAME),
            layers.Conv1DTranspose(3, 3, 2, output_padding=1, **BIAS),
            layers.MaxPooling1D(3, 2, "same"),
            layers.GlobalAveragePooling1D(),
        ],
    ),
    "2D": (
        (7, 6, 4),
        lambda: [
            layers.Conv2D(4, 3, groups=4, activation="gelu", **SAME, **BIAS),
            layers.Conv2D(5, (2, 3), dilation_rate=(3, 2), **SAME),
            layers.DepthwiseConv2D(3, dilation_rate=2, depth_multiplier=2, **SAME),
            layers.SeparableConv2D(5, 3, 2, depth_multiplier=2, activation="relu6", **BIAS),
            layers.AveragePooling2D((3, 2), 2, "same"),
            layers.GlobalAveragePooling2D(keepdims=True),
        ],
    ),
    "transposed": (
        (3, 4, 2),
        lambda: [
            layers.Conv2DTranspose(3, 4, 2, activation="leaky_relu", **SAME, **BIAS),
            layers.Conv2DTranspose(3, (1, 2), 3, **BIAS),
            layers.Conv2DTranspose(2, 3, (2, 1), **SAME),
        ],
    ),
    "3D": (
        (4, 5, 3, 2),
        lambda: [
            layers.Conv3D(3, (3, 2, 3), (1, 2, 1), **SAME, **BIAS),
            layers.Conv3D(2, (1, 3, 3), activation="silu"),
            layers.Conv3DTranspose(2, 2, 2),
            layers.MaxPooling3D(),
            layers.AveragePooling3D((2, 3, 1), 1),
        ],
    ),
    "dense": (
        (3, 2, 6),
        lambda: [
            layers.Dense(5, functools.partial(keras.activations.gelu, approximate=True), **BIAS),
            layers.EinsumDense("abcd,def->abcef", (3, 2, 2, 4), "relu", "ef", **BIAS),
            layers.EinsumDense("...cd,cde->...e", 5),
        ],
    ),
    "norms": (
        (3, 2, 6),
        lambda: [
            layers.LayerNormalization(),
            layers.LayerNormalization([2, 3], center=False),
            layers.GroupNormalization(2),
            layers.GroupNormalization(-1, scale=False),
            layers.RMSNormalization(),
        ],
    ),
}


def side_by_side(shape, make):
    inputs = keras.Input(shape)
    normalized, own = layers.Activation("silu")(Norm()(inputs)), make()
    return keras.Model(inputs, [layer(normalized) for layer in own] + [own[-1](inputs)])


def compare(model, stock, x, **options):
    passes = (
        forward_backward(m, [x], traced=True, training=True, **options) for m in (model, stock)
    )
    assert_close(*passes, 2e-5)


@pytest.mark.parametrize("case", CASES)
def test_each_type(case):
    shape, make = CASES[case]
    model, stock = twins(lambda: side_by_side(shape, make))
    compare(convert(model), stock, normal((2, *shape)))
    assert {row.route for row in report(model).layers} == {"native"}


@pytest.mark.skipif(BACKEND != "tensorflow", reason="the others always know their sizes")
@pytest.mark.parametrize("case", ["1D", "2D", "transposed", "3D"])
def test_sizes_that_are_unknown_while_tracing(case):
    import tensorflow as tf

    shape, make = CASES[case]
    unknown = (*[None] * (len(shape) - 1), shape[-1])
    model, stock = twins(lambda: side_by_side(unknown, make))

    def run(model, x):
        with tf.GradientTape() as tape:
            outputs = model(x, training=True)
            loss = sum(tf.reduce_sum(tf.sin(y)) for y in outputs)
        return outputs, tape.gradient(loss, model.trainable_weights)

    signature = [tf.TensorSpec((None, *unknown))]
    traced = tf.function(functools.partial(run, convert(model)), signature, autograph=False)
    for grown in (0, 3):
        x = normal((2, *(n + grown for n in shape[:-1]), shape[-1]))
        assert_close(traced(x), run(stock, tf.constant(x)), 2e-5)
    assert {row.route for row in report(model).layers} == {"native"}


def blocks():
    def named(cls, name, *args, **kwargs):
        return cls(*args, name=name, **kwargs)

    inputs = keras.Input((6, 6, 4))
    x = named(layers.Conv2D, "stem", 4, 3, use_bias=False)(layers.ZeroPadding2D()(inputs))
    x = named(layers.MaxPooling2D, "pool", 2, 1)(
        layers.ZeroPadding2D(((1, 0), (0, 1)))(layers.ReLU()(Norm()(x)))
    )
    for _ in range(3):  # the second sum is made again from the first
        y = layers.Conv2D(4, 1, activation="relu", **BIAS)(x)
        x = layers.ReLU()(layers.Add()([Norm(epsilon=0.1)(y), x]))
    gate = layers.Dense(4, "sigmoid")(named(layers.GlobalAveragePooling2D, "mean")(x))
    x = named(layers.Multiply, "gate")([gate, x])
    x = ops.gelu(named(layers.Dense, "wide", 4)(x))
    total = x + named(layers.Dense, "branch", 4)(x)
    x = named(layers.LayerNormalization, "before", epsilon=0.1)(total)
    x = layers.Add()([named(layers.GroupNormalization, "after", 2)(x), total])
    x = named(layers.RMSNormalization, "both")(layers.Add()([layers.Activation("gelu")(x), inputs]))
    return keras.Model(inputs, layers.ReLU()(x))


def test_whole_blocks():
    model, stock = twins(blocks, exact=True)
    compare(convert(model), stock, normal((2, 6, 6, 4)))
    rows = {row.layer: row for row in report(model).layers}
    assert {row.route for row in rows.values()} == {"native"}
    expected = {"stem": ("padding",), "pool": ("padding",), "wide": ("approximate_gelu",)}
    expected |= {
        "before": ("add before",),
        "after": ("add", "gelu"),
        "both": ("add before", "relu"),
    }
    assert {name: rows[name].fused_with for name in expected} == expected


def joins():
    inputs = keras.Input((6, 6, 4))
    skip = layers.ReLU()(Norm()(layers.Conv2D(5, 1)(inputs)))
    up = layers.Conv2DTranspose(3, 2, 2)(layers.MaxPooling2D()(skip))
    x = layers.Conv2D(4, 3, name="normalized", **SAME)(layers.Concatenate()([up, skip]))
    x = layers.ZeroPadding2D()(layers.Concatenate(3)([Norm()(x), inputs, skip]))
    x = layers.Conv2D(2, 3, activation="silu", name="three", **BIAS)(x)
    x = layers.Conv2D(3, 1, activation="relu", name="twice")(layers.Concatenate()([x, x]))
    x = layers.Conv2D(8, 1, name="widening")(layers.Concatenate()([x, inputs]))
    return keras.Model(inputs, layers.Conv2D(2, 1, name="rows")(layers.Concatenate(1)([x, x])))


def test_a_convolution_reads_the_parts_of_a_concatenation():
    model, stock = twins(joins, exact=True)
    compare(convert(model), stock, normal((2, 6, 6, 4)))
    joined = {row.layer for row in report(model).layers if "concatenation" in row.fused_with}
    assert joined == (set() if BACKEND == "torch" else {"normalized", "three", "twice"})


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: layers.LayerNormalization(1), "axes other than the last"),
        (lambda: layers.MaxPooling2D(data_format="channels_first"), "channels first"),
        (lambda: layers.MaxPooling2D(17, padding="same"), "over 256 elements"),
        (lambda: layers.Conv2D(2, 3, dtype="bfloat16"), "no kernel for bfloat16"),
        (lambda: layers.EinsumDense("abcd,be->aecd", (2, 4, 3)), "this equation"),
    ],
)
def test_what_has_no_kernel_runs_as_stock_and_says_so(make, reason):
    model, stock = twins(lambda: keras.Sequential([keras.Input((4, 4, 3)), make()]))
    x = normal((2, 4, 4, 3))
    assert_close(convert(model)(x), stock(x), 0)
    (row,) = report(model).layers
    assert row.route != "native" and reason in row.reason


@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.Conv1D(2, 5),
        lambda: layers.MaxPooling1D(5),
        pytest.param(
            lambda: layers.Conv1DTranspose(2, 2, 2, "same", output_padding=0),
            marks=pytest.mark.skipif(
                BACKEND == "tensorflow" and metadata.version("tensorflow").startswith("2.18."),
                reason="there stock ends the process",
            ),
        ),
    ],
)
def test_odd_geometry_gives_stocks_result_or_stocks_error(make):
    def outcome(model):
        try:
            return to_numpy(model(normal((2, 3, 2))))
        except Exception as error:
            return type(error)

    model, stock = twins(lambda: keras.Sequential([keras.Input((None, 2)), make()]))
    np.testing.assert_equal(outcome(convert(model)), outcome(stock))


def test_a_mask_reaches_the_mean_and_passes_a_dense_layer():
    def make():
        stack = [layers.Masking(), layers.Dense(3), layers.LayerNormalization()]
        return keras.Sequential([keras.Input((4, 2)), *stack, layers.GlobalAveragePooling1D()])

    (model, stock), x = twins(make), normal((2, 4, 2))
    x[:, 2:] = 0
    assert_close(convert(model)(x), stock(x))


def test_a_maximum_goes_to_the_first_of_equal_values():
    model, stock = twins(lambda: keras.Sequential([keras.Input((4, 4, 1)), layers.MaxPooling2D()]))
    compare(convert(model), stock, np.ones((1, 4, 4, 1), "float32"))


def sample_norm_block(make, dtype):
    inputs = [keras.Input((5, 12), dtype=dtype) for _ in range(2)]
    total = layers.Add(dtype=dtype)(inputs)
    x = layers.Add(dtype=dtype)([make(dtype=dtype, name="norm")(total), inputs[0]])
    return keras.Model(
        inputs, layers.Add(dtype=dtype)([layers.Activation("gelu", dtype=dtype)(x), total])
    )


@pytest.mark.parametrize(
    ("make", "dtype"),
    [
        (layers.LayerNormalization, "float32"),
        (layers.RMSNormalization, "float32"),
        (functools.partial(layers.GroupNormalization, 3), "float32"),
        (layers.LayerNormalization, "bfloat16"),
        (functools.partial(layers.GroupNormalization, 2), "float16"),
    ],
)
def test_sample_norms_on_each_route(make, dtype, route):
    model, stock = sample_norm_block(make, dtype), sample_norm_block(make, "float32")
    stock.set_weights([np.float32(w) for w in randomize(model).get_weights()])
    inputs = [ops.cast(normal((3, 5, 12), seed), dtype) for seed in range(2)]
    ours = forward_backward(
        convert(model), inputs, lambda *xs: model(list(xs), training=True), traced=True
    )
    wide = [ops.cast(x, "float32") for x in inputs]
    expected = forward_backward(stock, wide, lambda *xs: stock(list(xs)), traced=True)
    assert_close(ours, expected, {"float32": 1e-5, "float16": 4e-3, "bfloat16": 3e-2}[dtype])
    (row,) = (row for row in report(model).layers if row.layer == "norm")
    fused = (route, ("add before", "add", "gelu"))
    assert row[1:3] == (fused if route in ("native", "triton") else ("stock", ()))


@pytest.mark.skipif(BACKEND != "tensorflow", reason="elsewhere Keras has no float64 to judge by")
@pytest.mark.parametrize(
    ("shape", "make"),
    [
        ((16, 16, 64), lambda: layers.Conv2D(64, 3, **SAME)),
        ((200, 96), lambda: layers.Conv1D(32, 8, **SAME)),
        ((6, 6, 6, 16), lambda: layers.Conv3D(16, 3, **SAME)),
        ((12, 12, 48), lambda: layers.SeparableConv2D(32, 7, **SAME)),
        ((12, 12, 48), lambda: layers.Conv2DTranspose(16, 4, 2, **SAME)),
        ((300, 700), lambda: layers.Dense(40, "gelu")),
        ((300, 200), lambda: layers.LayerNormalization()),
        ((300, 200), lambda: layers.RMSNormalization()),
        ((30, 30, 32), lambda: layers.GroupNormalization(4)),
    ],
)
def test_the_error_against_float64_is_within_three_times_stocks(shape, make):
    def build():
        layer = make()
        layer.build((2, *shape))
        return layer

    (model, judge), x = twins(build, exact=True), normal((2, *shape), mean=0.5)
    exact, stock = forward_backward(judge, [np.float64(x)]), forward_backward(model, [x])
    ours = forward_backward(convert(model), [x])
    for *found, truth in zip(*map(keras.tree.flatten, (ours, stock, exact)), strict=True):
        own, theirs = (np.linalg.norm(to_numpy(v) - to_numpy(truth)) for v in found)
        assert own <= 3 * theirs
    assert report(model).layers[0].route == "native"
