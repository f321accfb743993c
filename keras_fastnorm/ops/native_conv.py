"""Dense and depthwise 2D convolutions by our own kernels, which make no whole copy of an input.

A convolution is linear in each operand, so each of its three ops has the other two as gradients.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from keras_fastnorm.compat import tf_api
from keras_fastnorm.ops import library, windows
from keras_fastnorm.ops.windows import Window


def dense_obstacle(kernel: Sequence[int], strides: Sequence[int], filters: int) -> str:
    """Why TensorFlow's own kernels suit a float32 convolution better, or an empty string."""
    isa, size = library.require().isa, tuple(kernel)
    # With other instruction sets TensorFlow has other kernels, which ours were not timed against.
    if isa not in ("avx2", "avx512"):
        return "our kernels are for AVX2 and AVX-512"
    # We copy each input once for every tap, and that takes enough arithmetic to pay for it.
    few_filters = filters < 16 and size != (1, 1)
    many_copies = isa == "avx512" and max(strides) == 1 and size not in ((1, 1), (3, 3))
    return "TensorFlow's kernels are faster for this shape" if few_filters or many_copies else ""


def _run(conv: Any, name: str, *operands: Any) -> Any:
    return getattr(library.require().ops, name)(*operands, **windows.to_attributes(conv))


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


def _forward_gradient(conv: Any, op: Any, dy: Any) -> list[Any]:
    (x, weights, *bias), skipped = op.inputs, tf_api.skipped_inputs(op)
    dx = None if 0 in skipped else conv.input_gradient(dy, weights)
    return [dx, *conv.parameter_gradients(x, dy)[: 1 + len(bias)]]


def _input_gradient_gradient(conv: Any, op: Any, ddx: Any) -> list[Any]:
    dy, weights = op.inputs
    return [conv.forward(ddx, weights), conv.parameter_gradients(ddx, dy)[0]]


def _weight_gradient_gradient(conv: Any, op: Any, *ddparameters: Any) -> list[Any]:
    x, dy = op.inputs
    return [conv.input_gradient(dy, ddparameters[0]), conv.forward(x, *ddparameters)]


def _register(name: str, kind: Callable[..., Any], find: Callable[..., list[Any]]) -> None:
    @tf.RegisterGradient(name)
    def gradient(op: Any, *upstream: Any) -> list[Any]:
        dense = [
            tf.zeros_like(output) if given is None else tf.convert_to_tensor(given)
            for given, output in zip(upstream, op.outputs, strict=True)
        ]
        return find(kind(*windows.from_attributes(op)), op, *dense)


for _name, _kind in (("FastNormConv", Dense), ("FastNormDepthwise", Depthwise)):
    _register(_name, _kind, _forward_gradient)
    _register(f"{_name}InputGrad", _kind, _input_gradient_gradient)
    _register(f"{_name}WeightGrad", _kind, _weight_gradient_gradient)
