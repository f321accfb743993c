"""A `same` convolution of a map smaller than its kernel, in a form with a fast CPU gradient.

TensorFlow's own gradient can be a hundred times too slow there. Dropping the taps that only ever
meet padding, and padding the input for the rest, gives the same sums with no more arithmetic.
"""

import math
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_fastnorm.graph.types import Node
from keras_fastnorm.ops.conv import Conv
from keras_fastnorm.ops.kernels import Context
from keras_fastnorm.ops.tensors import dtype_of, read
from keras_fastnorm.ops.windows import Window


class _Axis(NamedTuple):
    taps: slice  # the kernel positions that ever overlap the input
    padding: tuple[int, int]  # the padding that those taps need


def _axis(window: Window) -> _Axis:
    size, before, span = window.inputs, window.before, (window.outputs - 1) * window.stride
    first, end = max(before - span, 0), min(window.kernel, before + size)
    return _Axis(slice(first, end), (before - first, max(span + end - before - size, 0)))


def applies(node: Node, context: Context) -> bool:
    op = node.op
    small = any(window.inputs < window.kernel for window in op.windows(*node.inputs[:2]) or ())
    # With explicit zero padding, there might be no tap that overlaps the input.
    small = small and not any(axis.before or axis.after for axis in op.axes)
    bare = op.layout == "plain" and op.is_bare(node.inputs) and op.prologue is None
    return small and bare and not context.compiled and not context.frozen


def has_one_output(node: Node, context: Context) -> bool:
    return applies(node, context) and node.outputs[0].shape[1:3] == (1, 1)


def _trimmed(op: Conv, x: Any, kernel: Any) -> tuple[Any, list[_Axis]]:
    rows, columns = axes = [_axis(window) for window in op.windows(x, kernel) or ()]
    size = [rows.taps.stop - rows.taps.start, columns.taps.stop - columns.taps.start]
    kernel = read(kernel, dtype_of(x))
    if size != list(kernel.shape[:2]):
        kernel = tf.slice(kernel, [rows.taps.start, columns.taps.start, 0, 0], [*size, -1, -1])
    return kernel, axes


def _finished(op: Conv, y: Any, bias: Any) -> list[Any]:
    return [op.activation(y if bias is None else keras.ops.add(y, read(bias, dtype_of(y))))]


def padded(op: Conv, x: Any, kernel: Any, bias: Any, *_: Any) -> list[Any]:
    kernel, axes = _trimmed(op, x, kernel)
    x = tf.pad(x, [(0, 0), *(axis.padding for axis in axes), (0, 0)])
    return _finished(op, tf.nn.conv2d(x, kernel, [axis.stride for axis in op.axes], "VALID"), bias)


def product(op: Conv, x: Any, kernel: Any, bias: Any, *_: Any) -> list[Any]:
    kernel = _trimmed(op, x, kernel)[0]
    if kernel.shape[:2] != x.shape[1:3]:  # a stride may step over the map's far side
        x = x[:, : kernel.shape[0], : kernel.shape[1]]
    inputs, filters = math.prod(kernel.shape[:3]), kernel.shape[3]
    y = tf.matmul(tf.reshape(x, [-1, inputs]), tf.reshape(kernel, [inputs, filters]))
    return _finished(op, tf.reshape(y, [-1, 1, 1, filters]), bias)
