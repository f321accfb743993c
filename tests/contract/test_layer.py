"""The layer gives the results of Keras' own layers, on every route."""

import inspect

import keras
import numpy as np
import pytest
from keras import layers, ops
from support import (
    BACKEND,
    NormPair,
    assert_close,
    assert_no_less_accurate,
    dtype_of,
    exact_pass,
    forward_backward,
    hard_input,
    normal,
    route_of,
    to_numpy,
)

from keras_fastnorm import FusedBatchNormalization

ACTIVATIONS = [None, "relu", "relu6", "leaky_relu", "silu", "hard_silu"]
HAS_RENORM = "renorm" in inspect.signature(layers.BatchNormalization.__init__).parameters
SHAPE = (4, 3, 5, 6)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        *[((9, 1), -1), ((9, 65), 1), ((5, 9), 0), ((4, 7, 3), -1), ((4, 3, 40), 1)],
        *[((3, 5, 4, 65), 3), ((3, 3, 7, 7), 1), ((3, 4, 65, 2), -2), ((5, 2, 3, 4), 0)],
        *[((2, 3, 4, 2, 3), -1), ((2, 1, 4, 3, 5), 1), ((2, 3, 4, 5, 3), 2)],
    ],
)
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.crossed
def test_ranks_and_axes(route, shape, axis, training):
    pair = NormPair(shape, "relu", axis=axis)
    pair.check(normal(shape, mean=1, deviation=2), training=training)
    assert route_of(pair.fused) == route


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize("training", [True, False])
def test_activation_and_residual(route, activation, residual, training):
    pair = NormPair(SHAPE, activation)
    for layer in (pair.fused, pair.stock):
        layer.gamma.assign(layer.gamma * 4)  # past relu6's cap and hard_silu's knees
    pair.check(normal(SHAPE), *[normal(SHAPE, 5)] * residual, training=training)
    assert route_of(pair.fused) == route


@pytest.mark.parametrize("activation", ["tanh", "gelu", "softmax", lambda x: x * x])
def test_other_activations_run_after_the_norm(route, activation):
    pair = NormPair(SHAPE, activation)
    pair.check(normal(SHAPE), normal(SHAPE, 5))
    assert route_of(pair.fused) == route


@pytest.mark.parametrize(
    "options",
    [
        {"center": False},
        {"scale": False},
        {"center": False, "scale": False},
        {"momentum": 0},
        {"momentum": 1},
        {"epsilon": 1e-7},
        {"trainable": False},
    ],
    ids=str,
)
def test_options(route, options):
    pair = NormPair(SHAPE, "relu", **options)
    for step in range(2):
        pair.check(normal(SHAPE, step, deviation=0.01 if "epsilon" in options else 1))
    assert route_of(pair.fused) == route


def test_zero_and_negative_gamma(route):
    pair = NormPair(SHAPE, "relu")
    for layer in (pair.fused, pair.stock):
        layer.gamma.assign(np.float32([0, -1, 0, 2, -3, 0]))
    pair.check(normal(SHAPE), normal(SHAPE, 5))


@pytest.mark.parametrize("shape", [(1, 1, 1, 4), (2, 1, 1, 4), (3, 4)])
def test_few_elements_give_the_biased_variance(route, shape):
    pair, x = NormPair(shape, momentum=0), normal(shape)
    exact = exact_pass(pair.fused, x)
    assert_close(forward_backward(pair.fused, [x], training=True), exact)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16", "float16", "bfloat16"])
@pytest.mark.parametrize("training", [True, False])
def test_half_precision(route, policy, training):
    pair = NormPair(SHAPE, "silu", dtype=policy)
    dtype = pair.stock.compute_dtype
    # Squares of these overflow float16, so the statistics must be wider.
    x = ops.cast(normal(SHAPE, deviation=200 if training else 1), dtype)
    fused, stock = pair.passes(x, ops.cast(normal(SHAPE, 5), dtype), training=training)
    for ours, theirs in zip(*(keras.tree.flatten(p[:3]) for p in (fused, stock)), strict=True):
        assert dtype_of(ours) == dtype_of(theirs)
    # Stock rounds three times on the way to its output.
    rounding = 2.0**-10 if dtype == "float16" else 2.0**-7
    assert_close(fused[:3], stock[:3], 3 * rounding)
    assert_close(fused.state, stock.state, 1e-5 if policy.startswith("mixed") else rounding)
    assert route_of(pair.fused) == route


@pytest.mark.skipif(BACKEND != "tensorflow", reason="Keras narrows float64 on the others")
def test_float64(route):
    pair = NormPair(SHAPE, "relu", dtype="float64")
    fused, stock = pair.passes(np.float64(normal(SHAPE)))
    assert dtype_of(fused.outputs) == "float64"
    assert_close(fused, stock, 1e-12)
    assert route_of(pair.fused) == "portable"


def test_integer_input(route):
    pair, x = NormPair(SHAPE, "relu"), np.random.default_rng(0).integers(0, 255, SHAPE, "uint8")
    assert_close(pair.call_fused(x), pair.call_stock(x))


@pytest.mark.parametrize("case", ["large mean", "outlier"])
def test_no_less_accurate_than_stock(route, case):
    x = hard_input(case)
    pair = NormPair(x.shape, momentum=0)
    exact = exact_pass(pair.fused, x)
    assert_no_less_accurate(*pair.passes(x), exact)


@pytest.mark.parametrize("residual", [False, True])
def test_explicit_mask(route, residual):
    pair, mask = NormPair((4, 5, 3), "relu"), ops.convert_to_tensor(normal((4, 5)) > 0)
    pair.check(normal((4, 5, 3)), *[normal((4, 5, 3), 5)] * residual, mask=mask)
    assert route_of(pair.fused) == "portable"


@pytest.mark.parametrize("residual_masked", [False, True])
def test_propagated_mask_beside_a_residual(route, residual_masked):
    def build(fused):
        a, b = keras.Input((5, 3)), keras.Input((5, 3))
        x, r = layers.Masking()(a), layers.Masking()(b) if residual_masked else b
        if fused:
            y = FusedBatchNormalization(activation="relu")(x, residual=r)
        else:
            y = layers.ReLU()(layers.Add()([layers.BatchNormalization()(x), r]))
        return keras.Model([a, b], layers.BatchNormalization()(y))  # which uses the output's mask

    a, b = normal((4, 5, 3)), normal((4, 5, 3), 1)
    a[:, 3:], b[:, 4:] = 0, 0
    results = [(m([a, b], training=True), m.get_weights()) for m in (build(True), build(False))]
    assert_close(*results)


def test_mask_of_the_wrong_rank():
    with pytest.raises(ValueError, match="one dimension less"):
        FusedBatchNormalization()(normal((4, 5, 3)), mask=ops.ones((4,), "bool"))


@pytest.mark.skipif(not HAS_RENORM, reason="this Keras has no renorm")
def test_renorm(route):
    pair = NormPair(SHAPE, "relu", renorm=True, renorm_clipping={"rmax": 1.5, "dmax": 0.5})
    for step in range(3):
        pair.check(normal(SHAPE, step, mean=1, deviation=2), normal(SHAPE, 5))
    pair.check(normal(SHAPE), training=False)


def test_regularizers_and_constraints(route):
    options = {"gamma_regularizer": "l2", "beta_regularizer": "l1", "gamma_constraint": "non_neg"}
    pair = NormPair((None, 6), activity_regularizer="l2", **options)
    results = []
    for layer in (pair.fused, pair.stock):
        model = keras.Sequential([keras.Input((6,)), layer])
        model.compile("sgd", "mse")
        results.append((model.train_on_batch(normal((8, 6)), normal((8, 6), 1)), layer.weights))
    assert_close(*results)
    assert to_numpy(pair.fused.gamma).min() == 0


SPECIAL = [
    {},
    {"axis": 1},
    pytest.param({"renorm": True}, marks=pytest.mark.skipif(not HAS_RENORM, reason="no renorm")),
]


@pytest.mark.parametrize("options", SPECIAL, ids=str)
@pytest.mark.parametrize("shape", [(0, 6, 5, 6), (2, 6, 0, 6)])
def test_empty_batch(route, options, shape):
    layer = NormPair(shape, "relu", **options).fused
    before = [to_numpy(v) for v in layer.non_trainable_weights]
    result = forward_backward(layer, [np.zeros(shape, "float32")], training=True)
    assert tuple(result.outputs.shape) == shape
    assert_close(result.state, before, 0)
    assert_close(result.weight_gradients, [np.zeros(6)] * 2, 0)


@pytest.mark.parametrize("options", SPECIAL, ids=str)
@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
def test_non_finite_value_spares_its_channel(route, options, value):
    pair, x = NormPair((4, 6, 5, 6), **options), normal((4, 6, 5, 6))
    before = [to_numpy(v) for v in pair.fused.non_trainable_weights]
    x[1, 2, 3, 2] = value
    y, _ = pair.call_fused(x), pair.call_stock(x)
    assert not np.isfinite(to_numpy(y)[1, 2, 3, 2])
    expected = [to_numpy(v) for v in pair.stock.non_trainable_weights]
    for new, old in zip(expected, before, strict=True):
        new[2] = old[2]
    assert_close(pair.fused.non_trainable_weights, expected)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_do_not_hide_a_nan(route, activation):
    pair, x = NormPair(SHAPE, activation), normal(SHAPE)
    x[0, 0, 0, 0] = np.nan
    fused, stock = (np.isnan(to_numpy(y)) for y in (pair.call_fused(x), pair.call_stock(x)))
    assert (fused >= stock).all()
    assert fused[..., 0].all() or route != "native"


def test_stateless_call_changes_nothing(route):
    pair, x = NormPair(SHAPE), ops.convert_to_tensor(normal(SHAPE))
    before = pair.fused.get_weights()
    results = [
        layer.stateless_call(layer.trainable_weights, layer.non_trainable_weights, x, training=True)
        for layer in (pair.fused, pair.stock)
    ]
    assert_close(*results)
    assert_close(pair.fused.get_weights(), before, 0)


def test_arguments():
    layer = FusedBatchNormalization(1, 0.5, 1e-2, fused=True)
    assert isinstance(layer, layers.BatchNormalization)
    assert (layer.axis, layer.momentum, layer.epsilon) == (1, 0.5, 1e-2)
    assert "fused" not in layer.get_config()
    with pytest.raises(ValueError, match="rleu"):
        FusedBatchNormalization(activation="rleu")


@pytest.mark.parametrize("shape", [(4, 3, 5, 1), (1, 3, 5, 6), (5, 6)])
@pytest.mark.parametrize("make", [normal, lambda shape: keras.Input(batch_shape=shape)])
def test_residual_of_the_wrong_shape(route, shape, make):
    with pytest.raises(ValueError, match="residual") as error:
        FusedBatchNormalization()(make(SHAPE), residual=make(shape), training=True)
    assert str(SHAPE) in str(error.value)
    assert str(shape) in str(error.value)


def test_unknown_route(monkeypatch):
    monkeypatch.setenv("KERAS_FASTNORM_ROUTE", "fast")
    with pytest.raises(ValueError, match=r"KERAS_FASTNORM_ROUTE.*'fast'"):
        FusedBatchNormalization()(normal(SHAPE))
