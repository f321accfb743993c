"""A batch's mean and variance, and normalization by them, in plain ops."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_fastnorm.ops.tensors import dtype_of

# Turns one replica's mean, variance and count into those of all replicas, in float64.
Merge = Callable[[Any, Any, Any], Sequence[Any]]


class Moments(NamedTuple):
    """A batch's statistics, as vectors. For an empty batch they are zero."""

    mean: Any
    variance: Any
    shifted: Any  # x - shift, for a constant shift near the mean
    drift: Any  # mean - shift
    count: Any

    @property
    def variance_or_nan(self) -> Any:
        """The variance, or NaN for an empty batch, so that the moving statistics ignore it."""
        if isinstance(self.count, int):
            return self.variance if self.count else self.variance * math.nan
        return self.variance * (self.count / self.count)


def statistics_dtype(x: Any) -> str:
    return "float64" if dtype_of(x) == "float64" else "float32"


def other_axes(rank: int, axis: int) -> tuple[int, ...]:
    return tuple(i for i in range(rank) if i != axis)


def along(vector: Any, rank: int, axis: int) -> Any:
    """A per-channel vector, shaped to broadcast against the input."""
    return vector if axis == rank - 1 else ops.reshape(vector, [-1] + [1] * (rank - 1 - axis))


def moments(x: Any, rank: int, axis: int, mask: Any = None, merge: Merge | None = None) -> Moments:
    """The mean and variance, from sums about a rough mean, which avoids cancellation.

    Autodiff handles it to any order and in any mode, and its backward pass takes only two sums.
    """
    axes = other_axes(rank, axis)
    shape, count = ops.shape(x), count_of(x, axes)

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

    # Shift by the whole batch's mean: with a subset's, TensorFlow's sums lose more to an outlier.
    shift = total(ops.stop_gradient(x)) / _at_least_one(count)
    shifted = x - along(shift, rank, axis)
    drift = total(shifted) / _at_least_one(count)
    # abs, since rounding can leave a constant channel's variance just below zero.
    variance = ops.abs(total(ops.square(shifted)) / _at_least_one(count) - ops.square(drift))
    if merge is not None:
        origin = ops.cast(shift, "float64")
        mean, *others = merge(origin + ops.cast(drift, "float64"), variance, count)
        drift, variance, count = (ops.cast(value, x.dtype) for value in (mean - origin, *others))
    return Moments(shift + drift, variance, shifted, drift, count)


def count_of(x: Any, axes: Sequence[int]) -> Any:
    """Elements per channel: an int if that is known while tracing."""
    sizes = ops.shape(x)
    dtype = statistics_dtype(x)
    count = 1
    for axis in axes:  # torch.compile can't trace `math.prod` of a generator
        count *= sizes[axis] if isinstance(sizes[axis], int) else ops.cast(sizes[axis], dtype)
    return count


def _at_least_one(count: Any) -> Any:
    return max(count, 1) if isinstance(count, int) else ops.maximum(count, 1.0)


def normalize(batch: Moments, gamma: Any, beta: Any, epsilon: float, rank: int, axis: int) -> Any:
    scale = ops.rsqrt(batch.variance + epsilon) * gamma
    return batch.shifted * along(scale, rank, axis) + along(beta - batch.drift * scale, rank, axis)
