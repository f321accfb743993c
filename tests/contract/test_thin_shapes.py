"""Shapes for which our convolutions are the slower ones are left to the framework."""

import keras
import pytest
from keras import layers
from support import BACKEND, forward_backward, normal

from keras_fastnorm import convert, report
from keras_fastnorm.native import library

pytestmark = [
    pytest.mark.skipif(BACKEND == "jax", reason="XLA's are slower still"),
    pytest.mark.skipif("avx" not in library.require().isa, reason="there all shapes are left"),
]


@pytest.mark.parametrize(
    ("make", "shape", "is_ours"),
    [
        (lambda: layers.Conv1DTranspose(1, 64, 16), (8, 66), True),
        (lambda: layers.Conv3DTranspose(16, (6, 6, 1)), (1, 1, 1, 16), True),
        (lambda: layers.Conv2DTranspose(16, 3, 2, "same"), (4, 4, 1), True),
        (lambda: layers.Conv3D(16, (6, 6, 1)), (6, 6, 1, 16), True),
        (lambda: layers.Conv2D(3, 3), (6, 6, 16), True),
        (lambda: layers.Conv2D(3, 3, 2), (6, 6, 16), False),
        (lambda: layers.Conv2D(16, 3, groups=4), (6, 6, 16), False),
        (lambda: layers.Conv2DTranspose(16, 4, 2, "same"), (2, 2, 16), True),
        (lambda: layers.Conv2D(16, 3), (6, 6, 16), True),
    ],
)
def test_the_choice_goes_by_the_shape(make, shape, is_ours):
    model = convert(keras.Sequential([keras.Input(shape), make()]))
    forward_backward(model, [normal((1, *shape))], training=True)
    (row,) = report(model).layers
    assert (row.route == "native", "are faster for this shape" in row.reason) == (
        is_ours,
        not is_ours,
    )


@pytest.mark.parametrize(("rows", "is_small"), [(128, True), (2**14, False)])
def test_pytorch_keeps_a_small_dense_layer(rows, is_small):
    model = convert(keras.Sequential([keras.Input((16,)), layers.Dense(16)]))
    forward_backward(model, [normal((rows, 16))], training=True)
    (row,) = report(model).layers
    is_left = is_small and BACKEND == "torch"
    assert (row.route == "stock", "so small a layer" in row.reason) == (is_left, is_left)
