"""Batch normalization in plain ops, for what no kernel takes: masks, `renorm`, float64."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from keras import ops

from keras_fastnorm.compat import keras_api
from keras_fastnorm.ops import moments, moving_average
from keras_fastnorm.ops.base import Op, Output
from keras_fastnorm.ops.tensors import read


@dataclass(frozen=True, kw_only=True)
class GeneralBatchNorm(Op):
    """Inputs: x, the layer, and a mask or None. It updates the layer's state itself."""

    name = "general_batch_norm"
    follows_dtype = False

    training: bool
    dtype: str
    reason: str  # why it has no kernel

    def outputs(self, shape: Any, *others: Any) -> tuple[Output, ...]:
        return (Output(shape, self.dtype),)

    def reference(self, *inputs: Any, merge: moments.Merge | None = None) -> Sequence[Any]:
        x, layer, mask = inputs
        dtype, rank = moments.statistics_dtype(x), len(x.shape)
        x, axis, shape = read(x, dtype), layer.axis % rank, layer.moving_mean.shape
        gamma = read(layer.gamma, dtype) if layer.scale else ops.ones(shape, dtype)
        beta = read(layer.beta, dtype) if layer.center else ops.zeros(shape, dtype)
        if not self.training:
            mean, variance = read(layer.moving_mean, dtype), read(layer.moving_variance, dtype)
            y = ops.batch_normalization(x, mean, variance, axis, beta, gamma, layer.epsilon)
            return [read(y, self.dtype)]
        batch = moments.moments(x, rank, axis, mask, merge)
        if getattr(layer, "renorm", False):
            gamma, beta = keras_api.renorm_affine(layer, batch.mean, batch.variance, gamma, beta)
            _update_renorm(layer, batch, dtype)
        else:
            update = moving_average.Update(layer, batch.mean, batch.variance_or_nan, None)
            moving_average.move(update)
        return [read(moments.normalize(batch, gamma, beta, layer.epsilon, rank, axis), self.dtype)]


def _update_renorm(layer: Any, batch: moments.Moments, dtype: str) -> None:
    """Keras' own update, taken back for each channel whose statistics aren't finite."""
    state = [layer.moving_mean, layer.moving_variance]
    state += [layer.moving_stddev, layer.renorm_mean, layer.renorm_stddev]
    # Cloned, since a PyTorch variable is assigned in place.
    before = [read(variable, dtype) * 1.0 for variable in state]
    keras_api.renorm_update(layer, batch.mean, batch.variance)
    bits = moving_average.finite_bits(batch.variance_or_nan)
    for variable, old in zip(state, before, strict=True):
        moving_average.assign_where(bits, variable, read(variable, dtype), old)
