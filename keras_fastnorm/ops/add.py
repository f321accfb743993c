"""The sum of two tensors of one shape. Most end up in the kernel of a norm."""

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
    """Gives an add's two inputs the shape of their sum, for a kernel that can't broadcast.

    It moves no data where their sizes turn out to be equal.
    """

    name = "broadcast"

    def reference(self, x: Any, other: Any) -> Sequence[Any]:
        pairs = zip(sizes_of(x), sizes_of(other), strict=True)
        sizes = [(b if a == 1 else a) if isinstance(a, int) else _larger(a, b) for a, b in pairs]
        return [ops.broadcast_to(each, sizes) for each in (x, other)]


def _larger(size: Any, other: Any) -> Any:
    """Not the maximum: 1 gives way to 0."""
    return ops.where(ops.equal(size, 1), other, size)


def _read(builder: Builder, layer: Any, *operands: Value) -> Value | str:
    if len(operands) != 2:
        return f"has {len(operands)} inputs" if len(operands) > 2 else "adds a constant"
    if known(operands[0].shape) != known(operands[1].shape):
        return "broadcasts"
    return builder.add(Add(), *operands)[0]


READERS: dict[type, Reader] = dict.fromkeys((layers.Add, graph_api.operation("Add")), _read)
