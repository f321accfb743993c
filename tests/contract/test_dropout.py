"""Our dropout has stock's masks from the same seed, and fuses with the ops beside it."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from support import BACKEND, assert_close, normal, to_numpy
from twins import assert_same_pass, nodes, reasons, seeded, twins

from keras_fastnorm import report

pytestmark = pytest.mark.usefixtures("native_for_any_shape")
X = normal((3, 37, 7))


def model_of(body):
    x = keras.Input(X.shape[1:])
    return keras.Model(x, body(x))


def after_a_norm(rate=0.4, **options):
    return model_of(lambda x: layers.Dropout(rate, **options)(layers.LayerNormalization()(x)))


@pytest.mark.parametrize(("rate", "seed"), [(0.1, None), (0.5, 0), (0.97, 2**31 - 3), (1e-3, 12)])
def test_each_call_drops_what_stock_drops(rate, seed):
    def masks(model):
        return [to_numpy(model(normal((90, 37, 7)), training=True)) == 0 for _ in range(2)]

    ours, stock = twins(lambda: after_a_norm(rate, seed=seed))
    first, second = seeded(masks, ours)
    np.testing.assert_array_equal([first, second], seeded(masks, stock))
    assert (first != second).any()
    assert nodes(ours, "dropout")
    assert_close(ours.non_trainable_variables, stock.non_trainable_variables, 0)


@pytest.mark.parametrize("traced", [False, True])
def test_it_takes_the_activation_before_it_and_the_add_after_it(traced):
    def block(x):
        dropout = layers.Dropout(0.3)  # shared, so that the order of its draws matters
        y = layers.Dense(7)(dropout(layers.Dense(9, "gelu")(x)))
        return layers.LayerNormalization()(x + dropout(y))

    ours = assert_same_pass(lambda: model_of(block), [X], traced=traced)
    first, _ = nodes(ours, "dropout")
    assert "prologue=" in first or (BACKEND, traced) == ("tensorflow", False)
    assert ("add",) in [row.fused_with for row in report(ours).layers if "dropout" in row.layer]


def test_a_noise_shape_and_inference_are_stocks():
    assert not nodes(assert_same_pass(lambda: after_a_norm(noise_shape=(3, 1, 7)), [X]), "dropout")
    assert not nodes(assert_same_pass(after_a_norm, [X], training=False), "dropout")


def test_a_transposed_input():
    """PyTorch draws in the order of memory."""

    def make():
        return model_of(lambda x: layers.Dropout(0.5)(ops.transpose(layers.Dense(4)(x), (0, 2, 1))))

    assert bool(nodes(assert_same_pass(make, [X]), "dropout")) == (BACKEND != "torch")


@pytest.mark.skipif(BACKEND != "jax", reason="a setting of JAX's")
def test_another_generator_is_left_to_jax():
    import jax

    with jax.threefry_partitionable(False):
        ours = assert_same_pass(after_a_norm, [X])
    assert "draws its mask in a way that we don't follow" in reasons(ours)
