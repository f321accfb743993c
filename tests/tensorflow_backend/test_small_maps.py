"""Convolutions of maps smaller than their kernels."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from models import twins
from support import assert_close, forward_backward, normal
from tf_support import traced_ops

from keras_fastnorm import convert, report, revert


def convolution(size, kernel=3, strides=1, **options):
    layer = layers.Conv2D(5, kernel, strides, "same", bias_initializer="ones", **options)
    return keras.Sequential([keras.Input((*size, 4)), layer])


@pytest.mark.parametrize("seed", range(40))
def test_random_sizes_kernels_and_strides(seed):
    rng = np.random.default_rng(seed)
    kernel = [int(k) for k in rng.integers(2, 8, 2)]
    size = [int(n) for n in rng.permutation([rng.integers(1, min(kernel)), rng.integers(1, 7)])]
    strides = [int(s) for s in rng.integers(1, 4, 2)]
    model, stock = twins(lambda: convolution(size, kernel, strides, activation="tanh"))
    x = normal((3, *size, 4))
    assert_close(*(forward_backward(m, [x]) for m in (convert(model), stock)))
    assert "smaller than its kernel" in report(model)[0].reason


@pytest.mark.parametrize(("size", "op", "form"), [(1, "MatMul", "product"), (2, "Pad", "padded")])
def test_the_form_that_runs(size, op, form):
    model, spec = convert(convolution((size, size))), tf.TensorSpec((None, size, size, 4))
    assert form in report(model)[0].reason
    assert op in traced_ops(model, spec)
    assert op not in traced_ops(revert(model), spec)
    assert "smaller than" not in report(model)[0].reason


@pytest.mark.parametrize(("size", "options"), [(3, {}), (2, {"dilation_rate": 2})])
def test_other_convolutions_are_left(size, options):
    model = convert(convolution((size, size), **options))
    model(normal((1, size, size, 4)))
    assert "smaller than" not in report(model)[0].reason


def test_a_size_known_only_when_called_and_mixed_precision():
    model, stock = twins(lambda: convolution((None, None), dtype="mixed_bfloat16"))
    x = normal((2, 1, 1, 4))
    assert_close(*(forward_backward(m, [x]) for m in (convert(model), stock)), 2.0**-7)
    assert "smaller than its kernel" in report(model)[0].reason


def test_an_empty_batch():
    assert convert(convolution((1, 1)))(tf.zeros((0, 1, 1, 4))).shape == (0, 1, 1, 5)
