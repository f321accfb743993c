"""The sum of two tensors of one shape. Most end up in the kernel of a norm."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from keras import layers, ops

from keras_fastnorm.compat import graph_api
from keras_fastnorm.graph.types import Value
from keras_fastnorm.ops.base import Op, Output
from keras_fastnorm.ops.builder import Builder, Reader
from keras_fastnorm.ops.tensors import broadcast, known, sizes_of


@dataclass(frozen=True, kw_only=True)
class Add(Op):
    name = "add"

    strict: bool = False  # whether sizes that are unknown while tracing must turn out equal

    def outputs(self, shape: Any, *others: Any) -> tuple[Output, ...]:
        return (Output(shape if self.strict else broadcast(shape, others[0].shape)),)  # type: ignore[arg-type]

    def reference(self, x: Any, other: Any) -> Sequence[Any]:
        return [x + other]


@dataclass(frozen=True, kw_only=True)
class Broadcast(Op):
    """Gives its inputs a common shape, for a kernel that can't broadcast.

    It moves no data where their sizes turn out to be equal.
    """

    name = "broadcast"

    axes: int | None = None  # how many leading axes to broadcast; None for all

    def reference(self, *inputs: Any) -> Sequence[Any]:
        shapes = [sizes_of(x) for x in inputs]
        sizes = [
            functools.reduce(_larger, each)
            for each in zip(*(s[: self.axes] for s in shapes), strict=True)
        ]
        pairs = zip(inputs, shapes, strict=True)
        return [ops.broadcast_to(x, [*sizes, *shape[len(sizes) :]]) for x, shape in pairs]


def _larger(size: Any, other: Any) -> Any:
    """The size that two sizes broadcast to. It is not their maximum: 1 and 0 give 0."""
    if isinstance(size, int):
        return other if size == 1 else size
    return ops.where(ops.equal(size, 1), other, size)


def _read(builder: Builder, layer: Any, *operands: Value) -> Value | str:
    if len(operands) != 2:
        return f"has {len(operands)} inputs" if len(operands) > 2 else "adds a constant"
    if known(operands[0].shape) != known(operands[1].shape):
        return "broadcasts"
    return builder.add(Add(), *operands)[0]


READERS: dict[type, Reader] = dict.fromkeys((layers.Add, graph_api.operation("Add")), _read)
