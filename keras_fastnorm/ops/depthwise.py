"""A depthwise convolution by our own kernels, which need no padded or reordered copies."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from keras_fastnorm.compat import tf_api
from keras_fastnorm.ops import library, windows
from keras_fastnorm.ops.windows import Window


class Depthwise(NamedTuple):
    """It is linear in each operand, so each op's gradients are the other two ops."""

    rows: Window
    columns: Window

    def forward(self, x: Any, weights: Any) -> tf.Tensor:
        shape = [x.shape[0], self.rows.outputs, self.columns.outputs, x.shape[3]]
        return self._run("fast_norm_depthwise", x, weights, shape)

    def input_gradient(self, dy: Any, weights: Any) -> tf.Tensor:
        shape = [dy.shape[0], self.rows.inputs, self.columns.inputs, weights.shape[2]]
        return self._run("fast_norm_depthwise_input_grad", dy, weights, shape)

    def weight_gradient(self, x: Any, dy: Any) -> tf.Tensor:
        shape = [self.rows.kernel, self.columns.kernel, x.shape[3], 1]
        return self._run("fast_norm_depthwise_weight_grad", x, dy, shape)

    def parameter_gradients(self, x: Any, dy: Any, weights: Any, biased: bool) -> list[tf.Tensor]:
        return [self.weight_gradient(x, dy)]

    def _run(self, name: str, first: Any, second: Any, shape: list[Any]) -> tf.Tensor:
        result = getattr(library.require().ops, name)(first, second, **windows.to_attributes(self))
        result.set_shape(shape)
        return result


def _register(name: str, *gradients: Callable[[Depthwise, Any, Any], tf.Tensor]) -> None:
    """Each of `gradients` takes the result's gradient and the other operand."""

    @tf.RegisterGradient(name)
    def gradient(op: Any, upstream: Any) -> list[Any]:
        conv = Depthwise(*windows.from_attributes(op))
        upstream, skipped = tf.convert_to_tensor(upstream), tf_api.skipped_inputs(op)
        return [
            None if index in skipped else find(conv, upstream, op.inputs[1 - index])
            for index, find in enumerate(gradients)
        ]


_register("FastNormDepthwise", Depthwise.input_gradient, lambda c, dy, x: c.weight_gradient(x, dy))
_register("FastNormDepthwiseInputGrad", Depthwise.forward, Depthwise.weight_gradient)
_register(
    "FastNormDepthwiseWeightGrad",
    lambda c, dw, dy: c.input_gradient(dy, dw),
    lambda c, dw, x: c.forward(x, dw),
)
