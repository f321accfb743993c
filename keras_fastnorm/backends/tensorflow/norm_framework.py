"""Batch normalization by `FusedBatchNormV3`, which is cuDNN's on a GPU.

Grappler merges norm, add and ReLU into one cuDNN call only if they are adjacent nodes, in both
directions. So nothing may come between them: no cast, reshape, identity or control edge.
"""

import math
from typing import Any

import tensorflow as tf

from keras_fastnorm import cudnn
from keras_fastnorm.backends.tensorflow import compat, context
from keras_fastnorm.ops import moving
from keras_fastnorm.ops.kernels import Context
from keras_fastnorm.ops.norm import Norm, Normalized, fused_obstacle
from keras_fastnorm.ops.tensors import static_shape


def obstacle(norm: Norm, around: Context) -> str:
    """Why the op can't run this norm, or an empty string."""
    if reason := fused_obstacle(norm, around):
        return reason
    if norm.batch_statistics and norm.synchronized and context.replicas() > 1:
        return "synchronized across replicas"
    if not norm.batch_statistics and compat.op_determinism():
        return "op determinism, under which a GPU has no gradient for fixed statistics"
    if math.prod(size or 0 for size in static_shape(norm.x) or ()) >= 2**31:
        return "more elements than cuDNN can index"
    if (_samples(norm) or 0) > _most_samples(norm):
        return "more samples than cuDNN takes"
    if not around.on_cpu and norm.axis != norm.rank - 1 and _may_have_too_many(norm):
        return "its batch, unknown while tracing, may have more samples than cuDNN takes"
    return ""


def _most_samples(norm: Norm) -> int:
    """The limits that PyTorch puts on its own calls of cuDNN."""
    return 880_801 if norm.batch_statistics else 65_535


def _known_sizes(norm: Norm) -> tuple[Any, ...]:
    return static_shape(norm.x) or (None,) * norm.rank


def _samples(norm: Norm) -> int | None:
    """The first size of what the op would be given, if it is known."""
    sizes = _known_sizes(norm)[: norm.axis]
    sizes = sizes[:1] if norm.axis == norm.rank - 1 else sizes
    return None if None in sizes else math.prod(sizes)


def _may_have_too_many(norm: Norm) -> bool:
    """Not where that many samples would have more elements than a GPU's kernels can index."""
    known = math.prod(size or 1 for size in _known_sizes(norm)[1:])
    first_is_batch = norm.axis in (1, norm.rank - 1)
    return _samples(norm) is None and not (first_is_batch and known * _most_samples(norm) >= 2**31)


def forward(norm: Norm) -> Normalized:
    cudnn.note_use(cudnn.PERSISTENT, cudnn.WORKSPACE)  # a convolution nearly always came first
    shape = _shape(norm.x, norm.rank)
    x, data_format = _as_images(norm, norm.x, shape)
    reshaped, shift = x is not norm.x, None
    if norm.batch_statistics and x.dtype == tf.float32 and context.on_cpu(x):
        # The CPU kernels lose digits to a large mean, which Keras' own ops don't.
        axes = [0, 1, 2] if data_format == "NHWC" else [0, 2, 3]
        shift = tf.reduce_mean(tf.stop_gradient(x), axes, keepdims=True)
        x = x - shift
    gamma, beta = norm.affine("float32")
    mean, variance = ([], []) if norm.batch_statistics else norm.moving("float32")
    y, mean, variance, *_ = tf.raw_ops.FusedBatchNormV3(
        x=x,
        scale=gamma,
        offset=beta,
        mean=mean,
        variance=variance,
        epsilon=float(norm.epsilon),
        data_format=data_format,
        is_training=norm.batch_statistics,
    )
    if norm.batch_statistics:
        sizes = (size for i, size in enumerate(shape) if i != norm.axis)
        count = tf.cast(math.prod(sizes), tf.float32)
        if shift is not None:
            mean += tf.reshape(shift, [norm.channels])
        # Takes Bessel's correction out again. For an empty batch this is not finite.
        moving.update(norm, mean, variance * (1.0 - 1.0 / count))
    epilogue = norm.epilogue
    # cuDNN's backward kernel needs the promise that the add doesn't broadcast.
    back = (lambda z: tf.reshape(z, shape)) if reshaped else lambda z: z
    if epilogue.residual is None:
        return Normalized(back(epilogue(y)))
    if epilogue.may_broadcast and not epilogue.one_batch:
        return Normalized(epilogue(back(y)))
    with tf.control_dependencies(_shape_checks(norm.x, epilogue.residual)):
        residual, checked = _as_images(norm, epilogue.residual, shape)[0], tf.shape(x)
    return Normalized(back(epilogue.activation(_add(y, residual, checked))))


def _shape_checks(x: tf.Tensor, residual: tf.Tensor) -> list[Any]:
    if x.shape.is_fully_defined() and residual.shape.is_fully_defined():
        return []
    shapes = [tf.shape(x), tf.shape(residual)]
    # The raw op, since tf.Assert wraps it in a conditional. On the host, where shapes are, so
    # that a GPU need not wait; and with its name for a message, since a GPU has no strings.
    with tf.device("CPU:0"):
        check = tf.raw_ops.Assert(
            condition=tf.reduce_all(tf.equal(*shapes)),
            data=shapes,
            summarize=-1,
            name="residual_must_have_the_shape_of_the_input",
        )
    return [check]


def _add(y: tf.Tensor, residual: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
    """An add that Grappler can see never broadcasts, even where sizes are unknown."""
    if y.shape.is_fully_defined() and residual.shape.is_fully_defined():
        return y + residual
    # The broadcast moves no data: it only ties the two shapes together.
    return compat.with_gradient(
        lambda a, b: a + tf.broadcast_to(b, shape), [y, residual], lambda dy: [dy, dy]
    )


def _shape(x: tf.Tensor, rank: int) -> list[Any]:
    static = x.shape.with_rank(rank).as_list()
    dynamic = tf.shape(x) if None in static else static
    return [dynamic[i] if size is None else size for i, size in enumerate(static)]


def _as_images(norm: Norm, x: tf.Tensor, shape: list[Any]) -> tuple[tf.Tensor, str]:
    last = norm.axis == norm.rank - 1
    before, after = shape[: norm.axis], shape[norm.axis + 1 :]
    if _may_have_too_many(norm) and last:  # as one tall image, which has the same statistics
        return tf.reshape(x, [1, -1, 1, norm.channels]), "NHWC"
    if norm.rank == 4 and (last or norm.axis == 1):
        return x, "NHWC" if last else "NCHW"
    if last:
        images = [math.prod(before[:1]), math.prod(before[1:]), 1, norm.channels]
    else:
        images = [math.prod(before), norm.channels, math.prod(after), 1]
    return tf.reshape(x, images), "NHWC" if last else "NCHW"
