"""What our batch norm needs on TensorFlow alone: replicas, and an update of variables in place."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from keras_fastnorm.backends.tensorflow import binding, calls, compat, replica_statistics
from keras_fastnorm.compat import keras_api
from keras_fastnorm.ops import moving_average
from keras_fastnorm.ops.batch_norm import BatchNorm
from keras_fastnorm.ops.moving_average import MovingAverage
from keras_fastnorm.ops.tensors import is_number


def synchronized(op: BatchNorm, x: Any, *others: Any) -> Sequence[Any]:
    """Batch norm over all replicas. The statistics' gradients flow through the all-reduce."""
    *_, gamma, beta, residual = others
    count = tf.size(x, tf.int64) // gamma.shape[0]
    mean, variance = calls.run(op.statistics(x, gamma))
    merged = replica_statistics.merge(mean, variance, count)
    mean, variance, count = (tf.cast(value, tf.float32) for value in merged)
    (y,) = calls.apply(replace(op, training=False), x, mean, variance, gamma, beta, residual)
    return y, mean, variance * (count / count)  # NaN for an empty batch


def move(op: MovingAverage, *inputs: Any) -> Sequence[Any]:
    for update in moving_average.updates(inputs):
        if handles := _writable_handles(update.layer):
            keep = float(update.layer.momentum)
            binding.ops().fast_norm_move(*handles, *update[1:3], keep=keep, rate=1.0 - keep)
        else:
            moving_average.move(update)
    return ()


def _writable_handles(layer: Any) -> list[tf.Tensor]:
    """The moving statistics' handles, or none if the kernel may not write to them."""
    if keras_api.in_stateless_scope() or not is_number(layer.momentum):
        return []
    both = [v for v in (layer.moving_mean, layer.moving_variance) if v.aggregation == "none"]
    variables = map(compat.local_variable, keras_api.values_of(both))
    handles = [v.handle for v in variables if v is not None and v.dtype == tf.float32]
    return handles if len(handles) == 2 else []
