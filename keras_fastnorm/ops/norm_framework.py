"""Batch normalization by `FusedBatchNormV3`, which is cuDNN's on a GPU.

Grappler merges norm, add and ReLU into one cuDNN call only if they are adjacent nodes, in both
directions. So nothing may come between them: no cast, reshape, identity or control edge.
"""

import math
from typing import Any

import tensorflow as tf

from keras_fastnorm.compat import tf_api
from keras_fastnorm.ops import cudnn, moving
from keras_fastnorm.ops.activations import LINEAR, Activation
from keras_fastnorm.ops.norm_spec import Finish, Norm


def obstacle(norm: Norm) -> str:
    """Why the op can't run this norm, or an empty string."""
    if not norm.batch_statistics and tf_api.op_determinism():
        return "op determinism, under which a GPU has no gradient for fixed statistics"
    if (norm.x.shape.num_elements() or 0) >= 2**31:
        return "more elements than cuDNN can index"
    return ""


def start(norm: Norm) -> Finish:
    cudnn.note_use()
    shape = _shape(norm.x, norm.rank)
    x, data_format = _as_images(norm, shape)
    gamma, beta = norm.affine("float32")
    mean, variance = ([], []) if norm.batch_statistics else norm.moving("float32")
    y, mean, variance, *_ = tf.raw_ops.FusedBatchNormV3(
        x=x,
        scale=gamma,
        offset=beta,
        mean=mean,
        variance=variance,
        epsilon=norm.epsilon,
        data_format=data_format,
        is_training=norm.batch_statistics,
    )
    if norm.batch_statistics:
        sizes = (size for i, size in enumerate(shape) if i != norm.axis)
        count = tf.cast(math.prod(sizes), tf.float32)
        # Takes Bessel's correction out again. For an empty batch this is not finite.
        moving.update(norm, mean, variance * (1.0 - 1.0 / count))
    if x is not norm.x:
        y = tf.reshape(y, shape)

    def finish(residual: Any = None, activation: Activation = LINEAR) -> Any:
        if residual is None:
            return activation(y)
        # With an unknown batch size, the stock gradient would allow for broadcasting.
        return activation(tf_api.with_gradient(tf.add, [y, residual], lambda dy: [dy, dy]))

    return finish


def _shape(x: tf.Tensor, rank: int) -> list[Any]:
    static = x.shape.with_rank(rank).as_list()
    dynamic = tf.shape(x) if None in static else static
    return [dynamic[i] if size is None else size for i, size in enumerate(static)]


def _as_images(norm: Norm, shape: list[Any]) -> tuple[tf.Tensor, str]:
    last = norm.axis == norm.rank - 1
    if norm.rank == 4 and (last or norm.axis == 1):
        return norm.x, "NHWC" if last else "NCHW"
    before, after = shape[: norm.axis], shape[norm.axis + 1 :]
    if last:
        images = [math.prod(before[:1]), math.prod(before[1:]), 1, norm.channels]
    else:
        images = [math.prod(before), norm.channels, math.prod(after), 1]
    return tf.reshape(norm.x, images), "NHWC" if last else "NCHW"
