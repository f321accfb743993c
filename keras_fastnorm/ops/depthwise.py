"""A depthwise convolution by our own kernels, which need no padded or reordered copies."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from keras_fastnorm.compat import tf_api
from keras_fastnorm.ops import library


class Window(NamedTuple):
    """One axis: output i reads inputs i * stride - before + [0, kernel), where they exist."""

    inputs: int
    outputs: int
    kernel: int
    stride: int
    before: int


def window(size: int, kernel: int, stride: int, same: bool, extra: Sequence[int]) -> Window:
    """For an input that is first given `extra` zeros, before and after."""
    padded = size + sum(extra)
    outputs = math.ceil((padded if same else padded - kernel + 1) / stride)
    own = max((outputs - 1) * stride + kernel - padded, 0) // 2
    return Window(size, outputs, kernel, stride, extra[0] + own)


class Convolution(NamedTuple):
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

    def _run(self, name: str, first: Any, second: Any, shape: list[Any]) -> tf.Tensor:
        attributes = {
            f"{axis}_{field}": value
            for axis, own in zip(("row", "column"), self, strict=True)
            for field, value in own._asdict().items()
        }
        result = getattr(library.require().ops, name)(first, second, **attributes)
        result.set_shape(shape)
        return result


def _register(name: str, *gradients: Callable[[Convolution, Any, Any], tf.Tensor]) -> None:
    """Each of `gradients` takes the result's gradient and the other operand."""

    @tf.RegisterGradient(name)
    def gradient(op: Any, upstream: Any) -> list[Any]:
        windows = ([op.get_attr(f"{axis}_{f}") for f in Window._fields] for axis in ("row", "column"))
        conv = Convolution(*(Window(*values) for values in windows))
        upstream, skipped = tf.convert_to_tensor(upstream), tf_api.skipped_inputs(op)
        return [
            None if index in skipped else find(conv, upstream, op.inputs[1 - index])
            for index, find in enumerate(gradients)
        ]


_register(
    "FastNormDepthwise", Convolution.input_gradient, lambda c, dy, x: c.weight_gradient(x, dy)
)
_register("FastNormDepthwiseInputGrad", Convolution.forward, Convolution.weight_gradient)
_register(
    "FastNormDepthwiseWeightGrad",
    lambda c, dw, dy: c.input_gradient(dy, dw),
    lambda c, dw, x: c.forward(x, dw),
)
