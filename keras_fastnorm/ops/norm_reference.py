"""Batch normalization in plain ops: for XLA, export, and whatever the kernels can't do."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_fastnorm.compat import keras_api
from keras_fastnorm.ops import moving
from keras_fastnorm.ops.norm import Norm, Normalized
from keras_fastnorm.ops.norm_moments import Merge, Moments, moments, normalize, statistics_dtype
from keras_fastnorm.ops.tensors import read


def _no_replicas() -> Merge | None:
    raise NotImplementedError(  # as in Keras
        f"Argument synchronized=True is not supported with {keras.backend.backend()}."
    )


def forward(norm: Norm) -> Normalized:
    return Normalized(norm.epilogue(normalized(norm)))


def normalized(norm: Norm, find_merge: Callable[[], Merge | None] = _no_replicas) -> Any:
    """The output before the epilogue. `find_merge` is asked only for a synchronized norm."""
    dtype = statistics_dtype(norm.x)
    x, (gamma, beta) = read(norm.x, dtype), norm.affine(dtype)
    if norm.bias is not None:
        x = x + read(norm.bias, dtype)
    if not norm.batch_statistics:
        # Keras' own form, which converters know how to fold into the convolution before it.
        axis = -1 if norm.axis == norm.rank - 1 else norm.axis
        mean, variance = norm.moving(dtype)
        y = ops.batch_normalization(x, mean, variance, axis, beta, gamma, norm.epsilon)
        return read(y, norm.output_dtype)
    batch = moments(x, norm.rank, norm.axis, norm.mask, find_merge() if norm.synchronized else None)
    if norm.renorm is None:
        moving.update(norm, batch.mean, batch.variance_or_nan)
    else:
        gamma, beta = keras_api.renorm_affine(norm.renorm, batch.mean, batch.variance, gamma, beta)
        _update_renorm(norm.renorm, batch, dtype)
    y = normalize(batch, gamma, beta, norm.epsilon, norm.rank, norm.axis)
    return read(y, norm.output_dtype)


def _update_renorm(layer: keras.layers.BatchNormalization, batch: Moments, dtype: str) -> None:
    """Keras' own update, taken back for each channel whose statistics aren't finite."""
    state = [layer.moving_mean, layer.moving_variance]
    state += [layer.moving_stddev, layer.renorm_mean, layer.renorm_stddev]
    # Cloned, since a PyTorch variable is assigned in place.
    before = [read(variable, dtype) * 1.0 for variable in state]
    keras_api.renorm_update(layer, batch.mean, batch.variance)
    bits = moving.finite_bits(batch.variance_or_nan)
    for variable, old in zip(state, before, strict=True):
        moving.assign_where(bits, variable, read(variable, dtype), old)
