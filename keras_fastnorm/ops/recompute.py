"""A convolution that doesn't keep its input for the backward pass, but makes it again.

A norm keeps its own input, from which its output takes one quick pass. So a norm, an activation
and a convolution keep one tensor where they would keep two.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import tensorflow as tf

from keras_fastnorm.compat import tf_api


class Convolution(Protocol):
    def forward(self, x: Any, weights: Any) -> tf.Tensor: ...
    def input_gradient(self, dy: Any, weights: Any) -> tf.Tensor: ...
    def weight_gradient(self, x: Any, dy: Any) -> tf.Tensor: ...


class Dense(NamedTuple):
    """TensorFlow's own 2D convolution, of images whose sizes are known."""

    image_shape: Sequence[int]
    weight_shape: Sequence[int]
    strides: Sequence[int]
    padding: str

    def forward(self, x: Any, weights: Any) -> tf.Tensor:
        return tf.raw_ops.Conv2D(input=x, filter=weights, **self._options())

    def input_gradient(self, dy: Any, weights: Any) -> tf.Tensor:
        count = tf.shape(dy)[0] if dy.shape[0] is None else dy.shape[0]
        return tf.raw_ops.Conv2DBackpropInput(
            input_sizes=[count, *self.image_shape], filter=weights, out_backprop=dy, **self._options()
        )

    def weight_gradient(self, x: Any, dy: Any) -> tf.Tensor:
        return tf.raw_ops.Conv2DBackpropFilter(
            input=x, filter_sizes=list(self.weight_shape), out_backprop=dy, **self._options()
        )

    def _options(self) -> dict[str, Any]:
        return {"strides": [1, *self.strides, 1], "padding": self.padding.upper()}


def convolve(conv: Convolution, x: Any, weights: Any, remake: Callable[[], Any]) -> tf.Tensor:
    def gradient(dy: Any) -> list[tf.Tensor]:
        dy = tf.convert_to_tensor(dy)
        # Without the edge, a graph would make it at once, or merge it with the first.
        with tf.control_dependencies([dy]):
            again = remake()
        dweights = conv.weight_gradient(again, dy)
        # And without this one, it may leave many such tensors waiting while it runs ahead.
        with tf.control_dependencies([dweights]):
            return [conv.input_gradient(dy, weights), dweights]

    return tf_api.with_gradient(conv.forward, [x, weights], gradient)
