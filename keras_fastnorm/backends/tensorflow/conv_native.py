"""Dense and depthwise 2D convolutions by our own kernels, which make no whole copy of an input.

A convolution is linear in each operand, so each of its three ops has the other two as gradients.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_fastnorm.backends.tensorflow import binding, compat, conv_gradients
from keras_fastnorm.native import library, requests
from keras_fastnorm.ops.conv import Conv, Window
from keras_fastnorm.ops.kernels import Context

_AXES = ("row", "column")


def obstacle(conv: Conv, _: Context) -> str:
    return requests.conv_obstacle(conv, library.require().isa, "TensorFlow")


def dense(conv: Conv) -> tf.Tensor:
    passes = Dense(conv.rows, conv.columns)
    return conv_gradients.convolve(passes, conv.x, conv.parameters(), conv.remake)


def depthwise(conv: Conv) -> tf.Tensor:
    kernel, *bias = conv.parameters()
    y = conv_gradients.convolve(Depthwise(conv.rows, conv.columns), conv.x, [kernel], conv.remake)
    return keras.ops.add(y, *bias) if bias else y


def _run(conv: Any, name: str, *operands: Any) -> Any:
    pairs = zip(_AXES, conv, strict=True)
    attributes = {f"{axis}_{key}": n for axis, own in pairs for key, n in own._asdict().items()}
    return getattr(binding.ops(), name)(*operands, **attributes)


def _shaped(tensor: tf.Tensor, *shape: int | None) -> tf.Tensor:
    tensor.set_shape(shape)
    return tensor


class Dense(NamedTuple):
    rows: Window
    columns: Window

    def forward(self, x: Any, weights: Any, bias: Any = None) -> tf.Tensor:
        y = _run(self, "fast_norm_conv", x, weights, [] if bias is None else [bias])
        return _shaped(y, x.shape[0], self.rows.outputs, self.columns.outputs, weights.shape[3])

    def input_gradient(self, dy: Any, weights: Any) -> tf.Tensor:
        dx = _run(self, "fast_norm_conv_input_grad", dy, weights)
        return _shaped(dx, dy.shape[0], self.rows.inputs, self.columns.inputs, weights.shape[2])

    def parameter_gradients(self, x: Any, dy: Any) -> list[tf.Tensor]:
        """Of the weights and of a bias."""
        dweights, dbias = _run(self, "fast_norm_conv_weight_grad", x, dy)
        shape = (self.rows.kernel, self.columns.kernel, x.shape[3], dy.shape[3])
        return [_shaped(dweights, *shape), _shaped(dbias, dy.shape[3])]


class Depthwise(NamedTuple):
    rows: Window
    columns: Window

    def forward(self, x: Any, weights: Any) -> tf.Tensor:
        y = _run(self, "fast_norm_depthwise", x, weights)
        return _shaped(y, x.shape[0], self.rows.outputs, self.columns.outputs, x.shape[3])

    def input_gradient(self, dy: Any, weights: Any) -> tf.Tensor:
        dx = _run(self, "fast_norm_depthwise_input_grad", dy, weights)
        return _shaped(dx, dy.shape[0], self.rows.inputs, self.columns.inputs, weights.shape[2])

    def parameter_gradients(self, x: Any, dy: Any) -> list[tf.Tensor]:
        dweights = _run(self, "fast_norm_depthwise_weight_grad", x, dy)
        return [_shaped(dweights, self.rows.kernel, self.columns.kernel, x.shape[3], 1)]


# Each gives one function for each of its op's first two inputs, which finds that one's gradient.
# The second's also finds that of a bias.
_Finders = tuple[Callable[[], Any], Callable[[], list[Any]]]


def _of_forward(conv: Any, inputs: Any, dy: Any) -> _Finders:
    x, weights = inputs[:2]
    return lambda: conv.input_gradient(dy, weights), lambda: conv.parameter_gradients(x, dy)


def _of_input_gradient(conv: Any, inputs: Any, ddx: Any) -> _Finders:
    dy, weights = inputs
    return lambda: conv.forward(ddx, weights), lambda: conv.parameter_gradients(ddx, dy)


def _of_weight_gradient(conv: Any, inputs: Any, *upstream: Any) -> _Finders:
    x, dy = inputs
    return lambda: conv.input_gradient(dy, upstream[0]), lambda: [conv.forward(x, *upstream)]


def _register(name: str, kind: Callable[..., Any], finders: Callable[..., _Finders]) -> None:
    @tf.RegisterGradient(name)
    def gradient(op: Any, *upstream: Any) -> list[Any]:
        given = [
            tf.zeros_like(output) if d is None else tf.convert_to_tensor(d)
            for d, output in zip(upstream, op.outputs, strict=True)
        ]
        windows = (Window(*(op.get_attr(f"{a}_{key}") for key in Window._fields)) for a in _AXES)
        first, others = finders(kind(*windows), list(op.inputs), *given)
        skipped, count = set(compat.skipped_inputs(op)), len(op.inputs)
        rest = [None] * count if skipped >= set(range(1, count)) else others()
        return [None if 0 in skipped else first(), *rest][:count]


for _name, _kind in (("FastNormConv", Dense), ("FastNormDepthwise", Depthwise)):
    _register(_name, _kind, _of_forward)
    _register(f"{_name}InputGrad", _kind, _of_input_gradient)
    _register(f"{_name}WeightGrad", _kind, _of_weight_gradient)
