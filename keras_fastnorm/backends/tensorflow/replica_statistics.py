"""Merges the replicas' statistics, in one all-reduce forward and one backward."""

import tensorflow as tf

from keras_fastnorm.backends.tensorflow import context
from keras_fastnorm.ops.moments import Merge


def find_merge() -> Merge | None:
    return merge if context.replicas() > 1 else None


def merge(mean: tf.Tensor, variance: tf.Tensor, count: tf.Tensor) -> list[tf.Tensor]:
    """The whole batch's mean, variance and count, in float64.

    A shard's statistics may be NaN if it is empty. An empty batch's are zero.
    """
    mean, variance, count = (tf.cast(value, tf.float64) for value in (mean, variance, count))
    # In float64, since the subtraction below can cancel twice as many digits as a float32 has.
    moments = tf.math.multiply_no_nan(tf.concat([mean, variance + tf.square(mean)], 0), count)
    totals = context.sum_over_replicas(tf.concat([moments, [count]], 0))
    count = tf.stop_gradient(totals[-1])
    mean, squares = tf.split(totals[:-1] / tf.maximum(count, 1), 2)
    return [mean, tf.abs(squares - tf.square(mean)), count]
