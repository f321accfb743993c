"""Our kernels give stock's results exactly at an activation's kinks, and beside infinities."""

import keras
import numpy as np
import pytest
from keras import layers
from models import twins
from support import BACKEND, assert_close, forward_backward, normal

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
