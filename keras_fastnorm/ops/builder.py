"""Where a reader puts the nodes of one call of a layer or a function."""

from collections.abc import Callable
from typing import Any

from keras_fastnorm.compat import keras_api
from keras_fastnorm.graph.types import OBJECT, Node, Value
from keras_fastnorm.ops.base import Op

# (builder, layer or Keras operation, *operands) gives the output, or why it can't be read.
Reader = Callable[..., Value | str]


class Builder:
    """Collects the nodes of one call. Value ids start with the call's operands.

    Attributes:
        training: What the layer's `call` would get.
        values: By their ids: the variables, layers and functions, and None for all others.
    """

    def __init__(self, types: tuple[tuple[Any, str], ...], training: Any) -> None:
        self.training = training
        self.operands = [Value(index, *each) for index, each in enumerate(types)]
        self.values: list[Any] = [None] * len(types)
        self.nodes: list[Node] = []

    def weight(self, variable: Any) -> Value:
        return self._new(variable, tuple(variable.shape), keras_api.stored_dtype(variable), True)

    def constant(self, held: object) -> Value:
        return self._new(held, (), OBJECT)

    def add(self, op: Op, *inputs: Value | None) -> tuple[Value, ...]:
        x = inputs[0] if inputs else None
        found = op.outputs(x.shape if x else (), *inputs[1:])
        is_weight = all([each is None or each.is_weight for each in inputs])
        outputs = tuple(
            [self._new(None, y.shape, y.dtype or (x and x.dtype), is_weight) for y in found]
        )
        self.nodes.append(Node(op, inputs, outputs))
        return outputs

    def _new(self, held: object, shape: Any, dtype: Any, is_weight: bool = False) -> Value:
        self.values.append(held)
        return Value(len(self.values) - 1, shape, dtype, is_weight)
