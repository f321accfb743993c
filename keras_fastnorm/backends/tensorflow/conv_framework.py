"""TensorFlow's own 2D convolution, with a backward pass that keeps less.

It makes its input again from what the norm before it keeps, which takes one quick pass. So a norm
and a convolution keep one tensor instead of two.
"""

from typing import Any

import tensorflow as tf

from keras_fastnorm.backends.tensorflow import calls, compat
from keras_fastnorm.native.norms import Normalization
from keras_fastnorm.ops.conv import Conv
from keras_fastnorm.ops.kernels import Context
from keras_fastnorm.ops.producer import Produced


def applies(conv: Conv, context: Context) -> bool:
    recipe, padded = conv.recipe, any(axis.before or axis.after for axis in conv.axes)
    if conv.windows is None or conv.depthwise or padded or not context.differentiated:
        return False
    normalizes = recipe is not None and recipe.mean is not None and recipe.gate is None
    # A frozen layer's backward pass doesn't need its input.
    return normalizes and getattr(conv.kernel, "trainable", True)


def forward(conv: Conv) -> Produced:
    x, recipe, parameters = conv.x, conv.recipe, conv.parameters()
    assert recipe is not None
    weights, strides = parameters[0], [1, *(axis.stride for axis in conv.axes), 1]
    options = {"strides": strides, "padding": "SAME" if conv.same else "VALID"}

    def product(x: Any, weights: Any, bias: Any = None) -> tf.Tensor:
        y = tf.raw_ops.Conv2D(input=x, filter=weights, **options)
        return y if bias is None else tf.nn.bias_add(y, bias)

    def gradient(dy: Any) -> list[Any]:
        dy = tf.convert_to_tensor(dy)
        request = Normalization(-1, *recipe.steps).forward(*recipe.tensors[:6])
        # To a tape that takes second derivatives it is x, whatever that tape saw of the norm.
        # If it did not wait for dy, a graph would make it at once, or merge it with the first.
        again = compat.with_gradient(lambda _: calls.run(request, [dy])[0], [x], lambda d: [d])
        dweights = tf.raw_ops.Conv2DBackpropFilter(
            input=again, filter_sizes=weights.shape, out_backprop=dy, **options
        )
        # And without this edge it would run ahead, and leave many such tensors waiting.
        with tf.control_dependencies([dweights]):
            count = tf.shape(dy)[0] if dy.shape[0] is None else dy.shape[0]
            dx = tf.raw_ops.Conv2DBackpropInput(
                input_sizes=[count, *x.shape[1:]], filter=weights, out_backprop=dy, **options
            )
        return [dx, dweights, tf.raw_ops.BiasAddGrad(out_backprop=dy)][: 1 + len(parameters)]

    return Produced(compat.with_gradient(product, [x, *parameters], gradient))
