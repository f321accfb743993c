"""A `same` convolution of a map smaller than its kernel, in a form with a fast CPU gradient.

TensorFlow's own gradient can be a hundred times too slow there. Dropping the taps that only ever
meet padding, and padding the input for the rest, gives the same sums with no more arithmetic.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from keras_fastnorm.ops import tf_context, windows


class _Axis(NamedTuple):
    outputs: int
    taps: slice  # those that meet the input
    padding: tuple[int, int]  # what they need


def _axis(size: int, kernel: int, stride: int) -> _Axis:
    window = windows.window(size, kernel, stride, same=True)
    outputs, before = window.outputs, window.before
    span = (outputs - 1) * stride
    first, end = max(before - span, 0), min(kernel, before + size)
    return _Axis(outputs, slice(first, end), (before - first, max(span + end - before - size, 0)))


def choose_form(x: Any, kernel_size: Sequence[int], strides: Sequence[int]) -> str:
    """Says how `convolve` would run, or gives an empty string where it is not wanted."""
    sizes = tuple(x.shape[1:3])
    if all(n >= k for n, k in zip(sizes, kernel_size, strict=True)):
        return ""
    if not tf_context.on_cpu(x) or tf_context.needs_plain_ops(training=True):
        return ""
    outputs = math.prod(axis.outputs for axis in map(_axis, sizes, kernel_size, strides))
    return "a matrix product" if outputs == 1 else "padded first"


def convolve(x: tf.Tensor, kernel: Any, strides: Sequence[int]) -> tf.Tensor:
    rows, columns = map(_axis, x.shape[1:3], kernel.shape[:2], strides)
    height, width = (axis.taps.stop - axis.taps.start for axis in (rows, columns))
    if (height, width) != tuple(kernel.shape[:2]):
        kernel = tf.slice(
            kernel, [rows.taps.start, columns.taps.start, 0, 0], [height, width, -1, -1]
        )
    if rows.outputs * columns.outputs > 1:
        x = tf.pad(x, [(0, 0), rows.padding, columns.padding, (0, 0)])
        return tf.nn.conv2d(x, kernel, list(strides), "VALID")
    if (height, width) != tuple(x.shape[1:3]):  # a stride may step over the map's far side
        x = x[:, :height, :width]
    inputs, filters = math.prod(kernel.shape[:3]), kernel.shape[3]
    product = tf.matmul(tf.reshape(x, [-1, inputs]), tf.reshape(kernel, [inputs, filters]))
    return tf.reshape(product, [-1, 1, 1, filters])
