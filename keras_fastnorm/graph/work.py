"""Estimates from shapes how long stock Keras takes for each part of a step on a CPU.

The unit is the time of one multiply-add in a large matrix product. The figures are rough: they only
have to tell large parts from small ones.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import keras
from keras import layers

from keras_fastnorm.compat import graph_api, keras_api
from keras_fastnorm.graph.types import OBJECT, Node
from keras_fastnorm.ops.call import arguments_of, is_call
from keras_fastnorm.ops.conv import Conv, is_depthwise
from keras_fastnorm.ops.recurrent import Recurrent
from keras_fastnorm.ops.tensors import Shape, usual
from keras_fastnorm.passes import products

_ELEMENT = 15  # to read or write one
_OP = 1.5e6  # to start one
_WITH_GRADIENTS = 3  # the backward pass takes twice as long as the forward one
_DEPTHWISE = 8  # its multiply-adds reuse little, and so take this many times as long
_OPS_IN_A_TIME_STEP = 2
# How many times stock reads and writes an op's tensors, where that is not once.
_PASSES = {
    **{"batch_norm": 5, "sample_norm": 6, "Dropout": 4, "CrossEntropy": 3, "Softmax": 2},
    **dict.fromkeys(("reshape", "Reshape", "View", "Identity", "ExpandDims", "Squeeze"), 0),
}


class Work(NamedTuple):
    total: float = 0
    products: float = 0  # the part of it in the matrix products of dense layers and attention

    def times(self, factor: float) -> "Work":
        return Work(self.total * factor, self.products * factor)


LOOP = Work(1e8)  # what Keras spends on each step, whatever the model is


def summed(parts: Iterable[Work]) -> Work:
    return Work(*map(sum, zip(*parts, strict=True)))


def of_node(node: Node, is_training: bool) -> Work:
    tensors = [x for x in (*node.inputs, *node.outputs) if x and x.dtype != OBJECT]
    passes = _PASSES.get(getattr(node.op, "function", "") or node.op.name, 1)
    passes = passes if getattr(node.op, "training", True) else 1
    moved = _OP + _ELEMENT * sum(_size(x.shape) for x in tensors)
    work = summed([Work(passes * moved), _arithmetic(node)])
    learns = is_training and any(y.learns for y in node.outputs)
    return work.times(_WITH_GRADIENTS if learns else 1)


def _arithmetic(node: Node) -> Work:
    op, count = node.op, 0
    if isinstance(op, Conv):
        image = node.inputs[0] if op.layout == "transposed" else node.outputs[0]
        count = _size(image.shape[:-1]) * _size(node.inputs[1].shape)
        if op.layout != "matrix":
            return Work(count * (_DEPTHWISE if is_depthwise(node) else 1))
    elif isinstance(op, Recurrent):
        batch, steps, _ = usual(node.inputs[0].shape)
        return Work(steps * (batch * _size(node.inputs[1].shape) + _OPS_IN_A_TIME_STEP * _OP))
    elif is_call(node, "DotProductAttention"):
        query, key = arguments_of(node)[:2]
        count = 2 * _size(query.shape) * usual(key.shape)[1]
    elif operands := products.equation(node):
        labels = {label for x in operands for label in x.labels}
        count = math.prod(max(usual(tuple(x.size(label) for x in operands))) for label in labels)
    return Work(count, count)


def of_layer(layer: keras.Layer, sizes: Shape, is_training: bool) -> Work:
    """For one that no program ran. `sizes` are those of the model's input, the batch first."""
    is_rnn = isinstance(layer, layers.RNN)
    own = keras_api.own_weights(layer) if not is_rnn else layer.weights
    if keras_api.children(layer) and not own:
        return Work()
    shapes = [_filled(shape, sizes) for shape in _shapes_of(layer)]
    if not shapes:
        return Work()
    is_norm = "Normalization" in type(layer).__name__ and bool(layer.trainable_weights)
    moved = _OP + _ELEMENT * sum(map(math.prod, shapes))
    total = moved * (_PASSES["sample_norm"] if is_norm else 1)
    first = is_rnn or "Transpose" in type(layer).__name__
    rows = math.prod(shapes[0 if first else -1][:-1])
    matrices = [w.shape for w in own if len(w.shape) > 1 and w.name != "embeddings"]
    count = rows * sum(map(math.prod, matrices))
    if isinstance(layer, layers.EinsumDense) and matrices:  # its output may have an axis of heads
        count = math.isqrt(math.prod(shapes[0]) * math.prod(shapes[-1]) * math.prod(matrices[0]))
    total += count + (shapes[0][1] * _OPS_IN_A_TIME_STEP * _OP if is_rnn else 0)
    work = Work(total, count * isinstance(layer, layers.Dense | layers.EinsumDense))
    return work.times(_WITH_GRADIENTS if is_training else 1)


def _shapes_of(layer: keras.Layer) -> list[Any]:
    """Of its inputs and then its outputs, as far as they are known. Strings don't count."""
    if node := graph_api.last_node(layer):
        tensors = [*node.input_tensors, *node.output_tensors]
        return [x.shape for x in tensors if x.dtype != "string"]
    shape = keras_api.built_shape(layer)
    if not shape or not all(isinstance(n, int | None) for n in shape):
        return []
    width = getattr(layer, "units", None) or getattr(layer, "filters", None)
    if isinstance(layer, layers.Embedding):
        return [(*shape, layer.output_dim)]
    return [shape, (*shape[:-1], width) if isinstance(width, int) else shape]


def _filled(shape: Shape, sizes: Shape) -> Shape:
    own = [sizes[i] if i < len(sizes) and (n is None or i == 0) else n for i, n in enumerate(shape)]
    return usual(tuple(own))


def of_optimizer(optimizer: keras.Optimizer, weights: Sequence[keras.Variable]) -> Work:
    rule = getattr(optimizer, "inner_optimizer", optimizer)
    slots = bool(rule.momentum) if isinstance(rule, keras.optimizers.SGD) else 2
    return Work(sum((1 + 2 * slots) * (_OP / 2 + 3 * _ELEMENT * _size(w.shape)) for w in weights))


def _size(shape: Shape) -> int:
    return int(math.prod(usual(tuple(shape))))
