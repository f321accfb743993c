"""A `same` convolution of a map smaller than its kernel, in a form with a fast CPU gradient.

TensorFlow's own gradient can be a hundred times too slow there. Dropping the taps that only ever
meet padding, and padding the input for the rest, gives the same sums with no more arithmetic.
"""

import math
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_fastnorm.ops.conv import Conv
from keras_fastnorm.ops.kernels import Context
from keras_fastnorm.ops.producer import Produced
from keras_fastnorm.ops.windows import Window


class _Axis(NamedTuple):
    taps: slice  # those that meet the input
    padding: tuple[int, int]  # what they need


def _axis(window: Window) -> _Axis:
    size, before, span = window.inputs, window.before, (window.outputs - 1) * window.stride
    first, end = max(before - span, 0), min(window.kernel, before + size)
    return _Axis(slice(first, end), (before - first, max(span + end - before - size, 0)))


def applies(conv: Conv, context: Context) -> bool:
    small = any(window.inputs < window.kernel for window in conv.windows or ())
    # Zeros of its own might leave no tap that meets the input.
    small = small and not any(axis.before or axis.after for axis in conv.axes)
    return small and not conv.depthwise and not context.compiled


def has_one_output(conv: Conv, context: Context) -> bool:
    return applies(conv, context) and all(w.outputs == 1 for w in conv.windows or ())


def _parameters(conv: Conv) -> list[Any]:
    kernel, *bias = conv.parameters()
    rows, columns = (_axis(window).taps for window in conv.windows or ())
    size = [rows.stop - rows.start, columns.stop - columns.start]
    if size != list(kernel.shape[:2]):
        kernel = tf.slice(kernel, [rows.start, columns.start, 0, 0], [*size, -1, -1])
    return [kernel, *bias]


def padded(conv: Conv) -> Produced:
    kernel, *bias = _parameters(conv)
    x = tf.pad(conv.x, [(0, 0), *(_axis(w).padding for w in conv.windows or ()), (0, 0)])
    y = tf.nn.conv2d(x, kernel, [axis.stride for axis in conv.axes], "VALID")
    return Produced(keras.ops.add(y, *bias) if bias else y)


def product(conv: Conv) -> Produced:
    x, (kernel, *bias) = conv.x, _parameters(conv)
    if kernel.shape[:2] != x.shape[1:3]:  # a stride may step over the map's far side
        x = x[:, : kernel.shape[0], : kernel.shape[1]]
    inputs, filters = math.prod(kernel.shape[:3]), kernel.shape[3]
    y = tf.matmul(tf.reshape(x, [-1, inputs]), tf.reshape(kernel, [inputs, filters]))
    y = tf.reshape(y, [-1, 1, 1, filters])
    return Produced(keras.ops.add(y, *bias) if bias else y)
