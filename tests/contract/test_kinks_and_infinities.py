"""Our kernels give stock's results exactly at an activation's kinks, and beside infinities."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from models import twins
from support import BACKEND, assert_close, forward_backward, normal, to_numpy

from keras_fastnorm import convert, report

pytestmark = pytest.mark.usefixtures("native_for_any_shape")

KINKS = np.float32([0, 1.5, 6, -3, 3, 1])
ACTIVATIONS = [
    lambda: layers.ReLU(),
    lambda: layers.ReLU(6.0),
    lambda: layers.ReLU(1.5),
    lambda: layers.ReLU(negative_slope=0.25),
    lambda: layers.LeakyReLU(0.25),
    lambda: layers.LeakyReLU(0.0),
    lambda: layers.Activation("hard_silu"),
]
# With a first weight of zeros, each of these gives its second weight.
AFFINE_LAYERS = {
    "conv": lambda: layers.Conv2D(len(KINKS), 1),
    "batch norm": layers.BatchNormalization,
    "layer norm": layers.LayerNormalization,
    "group norm": lambda: layers.GroupNormalization(2),
}
ON_TRITON = [(kind, "triton") for kind in AFFINE_LAYERS if kind != "conv" and BACKEND == "torch"]


def routes_of_weighted_layers(model):
    names = {layer.name for layer in model.layers if layer.weights}
    return {row.route for row in report(model).layers if row.layer in names}


@pytest.mark.parametrize(
    ("kind", "route"), [(kind, "native") for kind in AFFINE_LAYERS] + ON_TRITON, indirect=["route"]
)
def test_the_slope_at_each_kink_is_the_backends_own(kind, route):
    def make():
        inputs = keras.Input((2, 2, len(KINKS)))
        return keras.Model(inputs, [act()(AFFINE_LAYERS[kind]()(inputs)) for act in ACTIVATIONS])

    (model, stock), x = twins(make), normal((2, 2, 2, len(KINKS)))
    for each in (model, stock):
        weights = each.trainable_weights
        for factor, offset in zip(weights[::2], weights[1::2], strict=True):
            factor.assign(np.zeros(factor.shape, "float32"))
            offset.assign(KINKS)
    passes = (forward_backward(m, [x], traced=True, training=True) for m in (convert(model), stock))
    assert_close(*passes)
    assert routes_of_weighted_layers(model) == {route}


def assert_stocks_where_it_has_a_number(make, x, factors=1.0):
    """An infinity counts as a number. Stock's NaNs depend on how its kernel pads and sums."""
    model, stock = twins(make)

    def run(m):
        return forward_backward(m, [x], lambda x: ops.multiply(m(x, training=True), factors))

    passes = run(convert(model)), run(stock)
    for ours, theirs in zip(*map(keras.tree.flatten, passes), strict=True):
        ours, theirs = to_numpy(ours), to_numpy(theirs)
        finite, infinite = np.isfinite(theirs), np.isinf(theirs)
        assert_close(ours[finite], theirs[finite])
        np.testing.assert_array_equal(ours[infinite], theirs[infinite])
    assert {row.route for row in report(model).layers} == {"native"}


def convolution(activation=None):
    """Large enough for Winograd's method."""
    conv = layers.Conv2D(16, 3, padding="same", activation=activation)
    return keras.Sequential([keras.Input((14, 14, 16)), conv])


@pytest.mark.parametrize(
    ("value", "activation"),
    [(np.inf, None), (np.inf, "relu6"), (-3.4e38, "relu6"), (-3.4e38, "tanh")],
)
def test_a_patch_of_huge_inputs_through_a_3x3_convolution(value, activation):
    x = normal((2, 14, 14, 16))
    x[0, 4:6, 4:6, 0] = x[1, 5:7, 5:7, 0] = value  # in the middle of a tile, and across four
    assert_stocks_where_it_has_a_number(lambda: convolution(activation), x)


def test_infinite_gradients_through_a_3x3_convolution():
    x = normal((1, 14, 14, 16))
    factors = np.ones_like(x)
    factors[0, 0, 5, 0] = factors[0, 6, 6, 1] = np.inf  # one is beside the padding
    assert_stocks_where_it_has_a_number(convolution, x, factors)


def test_the_mean_of_an_image_that_starts_with_an_infinity():
    def make():
        return keras.Sequential([keras.Input((3, 3, 2)), layers.GlobalAveragePooling2D()])

    x = normal((2, 3, 3, 2))
    x[0, 0, 0, 0] = np.inf
    assert_stocks_where_it_has_a_number(make, x)
