"""TensorFlow's own 2D convolution, with a backward pass that keeps less.

The backward pass recomputes the input from what the batch norm before it has saved, in one quick
pass. So the norm and the convolution together save one tensor instead of two.
"""

from typing import Any

import tensorflow as tf

from keras_fastnorm.backends.tensorflow import calls, compat
from keras_fastnorm.graph.types import Node
from keras_fastnorm.ops import launches
from keras_fastnorm.ops.conv import Conv
from keras_fastnorm.ops.kernels import Context
from keras_fastnorm.ops.tensors import dtype_of, read


def applies(node: Node, context: Context) -> bool:
    op, (x, kernel, *_), prologue = node.op, node.inputs, launches.split(node.op, node.inputs)[1]
    if not prologue or not prologue[1] or prologue[-1] or not op.is_bare(node.inputs):
        return False
    plain = op.layout == "plain" and not any(axis.before or axis.after for axis in op.axes)
    # A frozen layer's backward pass doesn't need its input.
    return plain and op.windows(x, kernel) is not None and kernel.learns


def forward(op: Conv, *inputs: Any) -> list[Any]:
    (x, *own), prologue = launches.split(op, inputs)
    assert op.prologue is not None
    norm = launches.norm_of(op.prologue)
    parameters = [read(weight, dtype_of(x)) for weight in own[:2] if weight is not None]
    weights, strides = parameters[0], [1, *(axis.stride for axis in op.axes), 1]
    options = {"strides": strides, "padding": "SAME" if op.same else "VALID"}

    def product(x: Any, weights: Any, bias: Any = None) -> tf.Tensor:
        y = tf.raw_ops.Conv2D(input=x, filter=weights, **options)
        return y if bias is None else tf.nn.bias_add(y, bias)

    def gradient(dy: Any) -> list[Any]:
        dy = tf.convert_to_tensor(dy)
        launch = norm.forward(*prologue[:6])
        # Record the recomputed tensor as x itself, so that second derivatives flow through x. It
        # waits for dy, or a graph would compute it early, or merge it with the forward norm.
        again = compat.with_gradient(lambda _: calls.run(launch, [dy])[0], [x], lambda d: [d])
        dweights = tf.raw_ops.Conv2DBackpropFilter(
            input=again, filter_sizes=weights.shape, out_backprop=dy, **options
        )
        # Without this edge, dx would race ahead and keep many recomputed inputs alive.
        with tf.control_dependencies([dweights]):
            count = tf.shape(dy)[0] if dy.shape[0] is None else dy.shape[0]
            dx = tf.raw_ops.Conv2DBackpropInput(
                input_sizes=[count, *x.shape[1:]], filter=weights, out_backprop=dy, **options
            )
        return [dx, dweights, tf.raw_ops.BiasAddGrad(out_backprop=dy)][: 1 + len(parameters)]

    return [op.activation(compat.with_gradient(product, [x, *parameters], gradient))]
