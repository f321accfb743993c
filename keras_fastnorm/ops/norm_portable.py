"""Batch normalization in plain ops: for XLA, export, and whatever the kernels can't do."""

import math
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_fastnorm.ops import moving
from keras_fastnorm.ops.activations import LINEAR, Activation
from keras_fastnorm.ops.norm_spec import Finish, Norm, dtype_of, read


class Moments(NamedTuple):
    """A batch's statistics, as vectors. For an empty batch they are zero."""

    mean: Any
    variance: Any
    shifted: Any  # x - shift, for a constant shift near the mean
    drift: Any  # mean - shift
    count: Any

    @property
    def variance_or_nan(self) -> Any:
        """NaN for an empty batch, so that the moving statistics ignore it."""
        if isinstance(self.count, int):
            return self.variance if self.count else self.variance * math.nan
        return self.variance * (self.count / self.count)


def statistics_dtype(x: Any) -> str:
    return "float64" if dtype_of(x) == "float64" else "float32"


def along(vector: Any, rank: int, axis: int) -> Any:
    """A per-channel vector, shaped to broadcast against the input."""
    return vector if axis == rank - 1 else ops.reshape(vector, [-1] + [1] * (rank - 1 - axis))


def moments(x: Any, rank: int, axis: int, mask: Any = None, synchronize: bool = False) -> Moments:
    """The corrected two-pass method: a rough mean, then sums about it, which can't cancel."""
    axes = tuple(i for i in range(rank) if i != axis)
    shape = ops.shape(x)
    sizes = [shape[i] for i in axes]
    count = math.prod(n if isinstance(n, int) else ops.cast(n, x.dtype) for n in sizes)

    def total(values: Any) -> Any:
        return ops.sum(values, axes) if axes else values

    if mask is not None:
        # As in Keras, masked statistics are never synchronized.
        mask = ops.broadcast_to(ops.cast(ops.expand_dims(mask, -1), "bool"), shape)
        divisor = total(ops.cast(mask, x.dtype)) + keras.config.epsilon()
        mean = total(ops.where(mask, x, 0)) / divisor
        centered = x - along(mean, rank, axis)
        variance = total(ops.square(ops.where(mask, centered, 0))) / divisor
        return Moments(mean, variance, centered, 0.0, count)

    rough = total(ops.stop_gradient(x))
    if synchronize:
        from keras_fastnorm.ops import tf_context

        rough, count = tf_context.sum_over_replicas([rough, ops.convert_to_tensor(count, x.dtype)])
    divisor = max(count, 1) if isinstance(count, int) else ops.maximum(count, 1.0)
    shift = rough / divisor
    shifted = x - along(shift, rank, axis)
    first, second = total(shifted), total(ops.square(shifted))
    if synchronize:
        first, second = tf_context.sum_over_replicas([first, second])
    drift = first / divisor
    # abs, since rounding can leave a constant channel's variance just below zero.
    variance = ops.abs(second / divisor - ops.square(drift))
    return Moments(shift + drift, variance, shifted, drift, count)


def normalize(batch: Moments, gamma: Any, beta: Any, epsilon: float, rank: int, axis: int) -> Any:
    scale = ops.rsqrt(batch.variance + epsilon) * gamma
    return batch.shifted * along(scale, rank, axis) + along(beta - batch.drift * scale, rank, axis)


def batch_moments(norm: Norm) -> Moments:
    x = read(norm.x, statistics_dtype(norm.x))
    return moments(x, norm.rank, norm.axis, norm.mask, norm.across_replicas)


def finisher(norm: Norm, normalized: Any) -> Finish:
    y = read(normalized, norm.output_dtype)

    def finish(
        residual: Any = None, activation: Activation = LINEAR, may_broadcast: bool = False
    ) -> Any:
        if residual is None:
            return activation(y)
        # An inference graph may be exported, and should hold no more than stock's would.
        strict = norm.called_for_training and not may_broadcast
        if strict and keras.backend.backend() == "tensorflow":
            from keras_fastnorm.ops import tf_context

            return activation(tf_context.add_same_shape(y, residual))
        return activation(y + residual)

    return finish


def start(norm: Norm) -> Finish:
    dtype = statistics_dtype(norm.x)
    gamma, beta = norm.affine(dtype)
    if norm.batch_statistics:
        batch = batch_moments(norm)
        moving.update(norm, batch.mean, batch.variance_or_nan)
        y = normalize(batch, gamma, beta, norm.epsilon, norm.rank, norm.axis)
    else:
        # Keras' own form, which converters know how to fold into the convolution before it.
        axis = -1 if norm.axis == norm.rank - 1 else norm.axis
        mean, variance = norm.moving(dtype)
        y = ops.batch_normalization(
            read(norm.x, dtype), mean, variance, axis, beta, gamma, norm.epsilon
        )
    return finisher(norm, y)
