"""A 2D convolution with a leaner and faster backward pass. Forward, it is TensorFlow's own.

Where it can make its input again, it doesn't keep it. A norm keeps its own input, from which its
output takes one quick pass; so a norm and a convolution keep one tensor instead of two.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from keras_fastnorm.compat import tf_api
from keras_fastnorm.ops import library, windows
from keras_fastnorm.ops.windows import Window


def weight_kernel_obstacle(dtype: str) -> str:
    """Why TensorFlow's own weight gradient is used, or an empty string."""
    if dtype != "float32":
        return f"no kernel for {dtype}"
    # With other instruction sets TensorFlow has other kernels, which ours was not timed against.
    return "" if library.require().isa == "avx2" else "our kernel is for AVX2"


class Dense(NamedTuple):
    rows: Window
    columns: Window

    def forward(self, x: Any, weights: Any) -> tf.Tensor:
        return tf.raw_ops.Conv2D(input=x, filter=weights, **self._options())

    def input_gradient(self, dy: Any, weights: Any) -> tf.Tensor:
        count = tf.shape(dy)[0] if dy.shape[0] is None else dy.shape[0]
        shape = [count, self.rows.inputs, self.columns.inputs, weights.shape[2]]
        return tf.raw_ops.Conv2DBackpropInput(
            input_sizes=shape, filter=weights, out_backprop=dy, **self._options()
        )

    def parameter_gradients(self, x: Any, dy: Any, weights: Any, biased: bool) -> list[tf.Tensor]:
        """Of the weights, and of the bias if there is one."""
        if weight_kernel_obstacle(x.dtype.name):
            dweights = tf.raw_ops.Conv2DBackpropFilter(
                input=x, filter_sizes=weights.shape, out_backprop=dy, **self._options()
            )
            return [dweights, tf.raw_ops.BiasAddGrad(out_backprop=dy)] if biased else [dweights]
        ops = library.require().ops
        dweights, dbias = ops.fast_norm_conv_weight_grad(x, dy, **windows.to_attributes(self))
        dweights.set_shape(weights.shape)
        dbias.set_shape(weights.shape[3:])
        return [dweights, dbias] if biased else [dweights]

    def _options(self) -> dict[str, Any]:
        valid = all(w == windows.window(w.inputs, w.kernel, w.stride, False) for w in self)
        strides = [1, self.rows.stride, self.columns.stride, 1]
        return {"strides": strides, "padding": "VALID" if valid else "SAME"}


@tf.RegisterGradient("FastNormConvWeightGrad")
def _second_gradient(op: Any, dweights: Any, dbias: Any) -> list[tf.Tensor]:
    (x, dy), conv = op.inputs, Dense(*windows.from_attributes(op))
    dweights = tf.zeros_like(op.outputs[0]) if dweights is None else tf.convert_to_tensor(dweights)
    ddy = conv.forward(x, dweights)
    return [conv.input_gradient(dy, dweights), ddy if dbias is None else ddy + dbias]


def convolve(
    conv: Any, x: Any, weights: Any, bias: Any, remake: Callable[[], Any] | None
) -> tf.Tensor:
    """`conv` is a `Dense` or a `Depthwise`. `remake`, if given, computes x again."""
    biased, needs_dx = bias is not None, tf_api.is_watched(x)

    def forward(x: Any, weights: Any, bias: Any = None) -> tf.Tensor:
        y = conv.forward(x, weights)
        return tf.nn.bias_add(y, bias) if biased else y

    def gradient(dy: Any) -> list[Any]:
        dy = tf.convert_to_tensor(dy)
        # Without this edge, a graph would remake x at once, or merge it with the first.
        with tf.control_dependencies([dy] if remake else []):
            again = remake() if remake else x
        found = conv.parameter_gradients(again, dy, weights, biased)
        # And without this one it would run ahead, and leave many such tensors waiting.
        with tf.control_dependencies(found[:1] if remake else []):
            return [conv.input_gradient(dy, weights) if needs_dx else None, *found]

    return tf_api.with_gradient(forward, [x, weights, *[bias] * biased], gradient)
