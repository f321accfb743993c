"""Batch normalization by our own kernels."""

from typing import Any, NamedTuple

import tensorflow as tf

from keras_fastnorm.backends.tensorflow import binding, compat, norm_gradients, norm_sync
from keras_fastnorm.compat import keras_api
from keras_fastnorm.ops import moving
from keras_fastnorm.ops.norm import Norm, Normalized
from keras_fastnorm.ops.tensors import is_number


class _Saved(NamedTuple):
    vectors: tuple[Any, ...]  # mean, variance, gamma and beta
    own_statistics: bool  # whether the apply op's gradient is to cover the statistics too


def forward(norm: Norm) -> Normalized:
    affine = norm.affine("float32")
    shared = norm.batch_statistics and norm.synchronized and bool(norm_sync.find_merge())
    if not norm.batch_statistics:
        statistics = norm.moving("float32")
    else:
        statistics = _shared_statistics(norm) if shared else _batch_statistics(norm)
    saved = _Saved((*statistics, *affine), norm.batch_statistics and not shared)
    # A tape keeps every eager op's output, so a recipe would save nothing there.
    recipe = None if tf.executing_eagerly() else norm.recipe(*saved)
    y = apply(norm, saved)
    if recipe and norm.epilogue.remade:
        setattr(y, norm_gradients.REMADE, True)
    return Normalized(y, saved, recipe)


def apply(norm: Norm, saved: _Saved) -> tf.Tensor:
    x, residual = norm.x, norm.epilogue.residual
    if norm.epilogue.may_broadcast:  # repeating x changes neither its statistics nor their gradient
        shape = tf.broadcast_dynamic_shape(tf.shape(x), tf.shape(residual))
        x, residual = (tf.broadcast_to(operand, shape) for operand in (x, residual))
        x.set_shape(norm.x.shape)
    return binding.ops().fast_norm_apply(
        *(x, *saved.vectors, [] if residual is None else [residual]),
        axis=norm.axis,
        epsilon=float(norm.epsilon),
        activation=norm.epilogue.activation.name,
        parameter=norm.epilogue.activation.parameter,
        batch_statistics=saved.own_statistics,
    )


def extend(norm: Norm, saved: _Saved, earlier: tf.Tensor) -> Normalized:
    y = norm_gradients.as_step_after(earlier, norm, lambda: apply(norm, saved))
    return Normalized(y, saved, norm.recipe(*saved))


def _batch_statistics(norm: Norm) -> tuple[tf.Tensor, tf.Tensor]:
    mean, variance = norm.moments or _moments(norm, tf.stop_gradient(norm.x))
    if handles := _writable_handles(norm):
        keep = float(norm.momentum)
        binding.ops().fast_norm_move(*handles, mean, variance, keep=keep, rate=1.0 - keep)
    else:
        moving.update(norm, mean, variance)
    return mean, variance


def _shared_statistics(norm: Norm) -> tuple[tf.Tensor, tf.Tensor]:
    count = tf.size(norm.x, tf.int64) // norm.channels
    merged = norm_sync.merge(*_moments(norm, norm.x), count)
    mean, variance, count = (tf.cast(value, tf.float32) for value in merged)
    moving.update(norm, mean, variance * (count / count))  # NaN for an empty batch
    return mean, variance


def _moments(norm: Norm, x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    mean, variance = binding.ops().fast_norm_moments(x, axis=norm.axis)
    mean.set_shape([norm.channels])
    variance.set_shape([norm.channels])
    return mean, variance


def _writable_handles(norm: Norm) -> list[tf.Tensor]:
    """The moving statistics' handles, or none if the kernel may not write to them."""
    if keras_api.in_stateless_scope() or not is_number(norm.momentum):
        return []
    both = (norm.moving_mean, norm.moving_variance)
    variables = [compat.local_variable(v.value) for v in both if v.aggregation == "none"]
    handles = [v.handle for v in variables if v is not None and v.dtype == tf.float32]
    return handles if len(handles) == 2 else []
