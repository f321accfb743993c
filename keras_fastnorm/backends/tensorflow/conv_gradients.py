"""A 2D convolution whose backward pass keeps less.

Where it can make its input again, it doesn't keep it. A norm keeps its own input, from which its
output takes one quick pass; so a norm and a convolution keep one tensor instead of two.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from keras_fastnorm.backends.tensorflow import compat
from keras_fastnorm.ops.conv import Conv, Window, window


class _StockDense(NamedTuple):
    """The methods of `conv_native.Dense`, on TensorFlow's own kernels."""

    rows: Window
    columns: Window

    def forward(self, x: Any, weights: Any, bias: Any = None) -> tf.Tensor:
        y = tf.raw_ops.Conv2D(input=x, filter=weights, **self._options())
        return y if bias is None else tf.nn.bias_add(y, bias)

    def input_gradient(self, dy: Any, weights: Any) -> tf.Tensor:
        count = tf.shape(dy)[0] if dy.shape[0] is None else dy.shape[0]
        shape = [count, self.rows.inputs, self.columns.inputs, weights.shape[2]]
        return tf.raw_ops.Conv2DBackpropInput(
            input_sizes=shape, filter=weights, out_backprop=dy, **self._options()
        )

    def parameter_gradients(self, x: Any, dy: Any) -> list[tf.Tensor]:
        shape = [self.rows.kernel, self.columns.kernel, x.shape[3], dy.shape[3]]
        dweights = tf.raw_ops.Conv2DBackpropFilter(
            input=x, filter_sizes=shape, out_backprop=dy, **self._options()
        )
        return [dweights, tf.raw_ops.BiasAddGrad(out_backprop=dy)]

    def _options(self) -> dict[str, Any]:
        valid = all(w == window(w.inputs, w.kernel, w.stride, False) for w in self)
        strides = [1, self.rows.stride, self.columns.stride, 1]
        return {"strides": strides, "padding": "VALID" if valid else "SAME"}


def by_framework(conv: Conv) -> tf.Tensor:
    return convolve(_StockDense(conv.rows, conv.columns), conv.x, conv.parameters(), conv.remake)


def convolve(
    passes: Any, x: Any, parameters: Sequence[Any], remake: Callable[[], Any] | None
) -> tf.Tensor:
    """`parameters` are the weights, then any bias. `remake`, if given, computes x again."""
    needs_dx, learns = compat.is_watched(x), any(map(compat.is_watched, parameters))

    def gradient(dy: Any) -> list[Any]:
        dy = tf.convert_to_tensor(dy)
        # Without this edge, a graph would remake x at once, or merge it with the first.
        with tf.control_dependencies([dy] if remake else []):
            # To a tape that takes second derivatives it is x, whatever that tape saw of the norm.
            again = compat.with_gradient(lambda _: remake(), [x], lambda d: [d]) if remake else x
        found = passes.parameter_gradients(again, dy) if learns else [None, None]
        # And without this one it would run ahead, and leave many such tensors waiting.
        with tf.control_dependencies(found[:1] if remake else []):
            dx = passes.input_gradient(dy, parameters[0]) if needs_dx else None
        return [dx, *found[: len(parameters)]]

    return compat.with_gradient(passes.forward, [x, *parameters], gradient)
