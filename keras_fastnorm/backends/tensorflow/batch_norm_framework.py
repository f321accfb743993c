"""Batch normalization by `FusedBatchNormV3`, which is cuDNN's on a GPU.

Grappler merges norm, add and ReLU into one cuDNN call only if they are adjacent nodes, in both
directions. So nothing may come between them: no cast, reshape, identity or control edge.
"""

import math
from typing import Any

import tensorflow as tf

from keras_fastnorm import cudnn
from keras_fastnorm.backends.tensorflow import compat, context
from keras_fastnorm.graph.types import Node
from keras_fastnorm.ops.batch_norm import BatchNorm
from keras_fastnorm.ops.kernels import Context
from keras_fastnorm.ops.tensors import Shape, known, sizes_of


def unsupported(node: Node, around: Context) -> str:
    op, x = node.op, node.inputs[0]
    sizes = known(x.shape)
    if op.synchronized and context.replicas() > 1:
        return "synchronized across replicas"
    if not op.training and compat.op_determinism():
        return "op determinism, under which a GPU has no gradient for fixed statistics"
    if math.prod(size or 0 for size in sizes) >= 2**31:
        return "more elements than cuDNN can index"
    if (_samples(op, sizes) or 0) > _most_samples(op):
        return "more samples than cuDNN takes"
    if around.on_cpu:
        return ""
    if op.axis != len(sizes) - 1 and _may_have_too_many(op, sizes):
        return "its batch, unknown while tracing, may have more samples than cuDNN takes"
    if op.training and x.dtype == "float32" and cudnn.persistent_by_default():
        return "cuDNN's persistent mode, which is on for half precision, can overflow in float32"
    return ""


def _most_samples(op: BatchNorm) -> int:
    """The limits that PyTorch puts on its own calls of cuDNN."""
    return 880_801 if op.training else 65_535


def _samples(op: BatchNorm, shape: Shape) -> int | None:
    """The batch size that TensorFlow's op would be given, or None if it is unknown."""
    sizes = shape[: min(op.axis, 1) if op.axis == len(shape) - 1 else op.axis]
    return None if None in sizes else math.prod(sizes)


def _may_have_too_many(op: BatchNorm, shape: Shape) -> bool:
    """Whether an unknown batch could exceed cuDNN's limit, and still fit 32-bit indices."""
    each = math.prod(size or 1 for size in shape[1:])
    first_is_batch = op.axis in (1, len(shape) - 1)
    return _samples(op, shape) is None and not (
        first_is_batch and each * _most_samples(op) >= 2**31
    )


def forward(op: BatchNorm, given: Any, *others: Any) -> list[Any]:
    cudnn.note_use(cudnn.PERSISTENT, cudnn.WORKSPACE)  # a convolution has likely read WORKSPACE
    mean, variance, gamma, beta, residual = others
    shape = [*sizes_of(given)]
    shape[op.axis] = gamma.shape[0]
    images, data_format = _as_images(op, tuple(given.shape), shape)
    x, shift = given if images is None else tf.reshape(given, images), None
    if op.training and x.dtype == tf.float32 and context.on_cpu(x):
        # The CPU kernels lose digits to a large mean, which Keras' own ops don't.
        axes = [0, 1, 2] if data_format == "NHWC" else [0, 2, 3]
        shift = tf.reduce_mean(tf.stop_gradient(x), axes, keepdims=True)
        x = x - shift
    y, mean, variance, *_ = tf.raw_ops.FusedBatchNormV3(
        x=x,
        scale=gamma,
        offset=beta,
        mean=[] if op.training else mean,
        variance=[] if op.training else variance,
        epsilon=op.epsilon,
        data_format=data_format,
        is_training=op.training,
    )
    if residual is not None:
        # cuDNN's backward kernel needs the promise that the add doesn't broadcast.
        with tf.control_dependencies(_shape_checks(given, residual)):
            residual, checked = (
                residual if images is None else tf.reshape(residual, images),
                tf.shape(x),
            )
        y = _add(y, residual, checked)
    y = op.activation(y) if images is None else tf.reshape(op.activation(y), shape)
    if not op.training:
        return [y]
    count = tf.cast(math.prod(size for i, size in enumerate(shape) if i != op.axis), tf.float32)
    # Takes Bessel's correction out again. For an empty batch this is not finite.
    variance *= 1.0 - 1.0 / count
    return [y, mean if shift is None else mean + tf.reshape(shift, gamma.shape), variance]


def _shape_checks(x: tf.Tensor, residual: tf.Tensor) -> list[Any]:
    if x.shape.is_fully_defined() and residual.shape.is_fully_defined():
        return []
    shapes = [tf.shape(x), tf.shape(residual)]
    # The raw op, since tf.Assert adds a conditional. It runs on the host, where shapes live, so a
    # GPU need not wait. Its name serves as the message, since a GPU has no strings.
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


def _as_images(op: BatchNorm, static: Shape, shape: list[Any]) -> tuple[list[Any] | None, str]:
    """The shape that TensorFlow's op takes, or None for x's own; and its layout."""
    last, channels = op.axis == len(shape) - 1, shape[op.axis]
    before, after = shape[: op.axis], shape[op.axis + 1 :]
    if last and _may_have_too_many(op, static):  # as one tall image, with the same statistics
        return [1, -1, 1, channels], "NHWC"
    if len(shape) == 4 and (last or op.axis == 1):
        return None, "NHWC" if last else "NCHW"
    if last:
        return [math.prod(before[:1]), math.prod(before[1:]), 1, channels], "NHWC"
    return [math.prod(before), channels, math.prod(after), 1], "NCHW"
