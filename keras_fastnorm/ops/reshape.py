"""Another shape or order for the axes of a tensor, for a kernel that takes only one form."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from keras import ops

from keras_fastnorm.graph.types import Value
from keras_fastnorm.ops.base import Op, Output
from keras_fastnorm.ops.builder import Builder
from keras_fastnorm.ops.tensors import sizes_of


@dataclass(frozen=True, kw_only=True)
class Reshape(Op):
    name = "reshape"

    kept: int  # how many of the first axes stay
    sizes: tuple[int, ...]  # of the remaining axes

    def outputs(self, shape: Any, *others: Any) -> tuple[Output, ...]:
        return (Output((*shape[: self.kept], *self.sizes)),)

    def reference(self, x: Any) -> Sequence[Any]:
        return [ops.reshape(x, self.outputs(sizes_of(x))[0].shape)]


@dataclass(frozen=True, kw_only=True)
class Rearrange(Op):
    """A transpose that may also add axes of size 1, and leave out such axes."""

    name = "rearrange"

    axes: tuple[int | None, ...]  # for each output axis, its axis in x, or None for a new one

    def outputs(self, shape: Any, *others: Any) -> tuple[Output, ...]:
        return (Output(tuple([1 if axis is None else shape[axis] for axis in self.axes])),)

    def reference(self, x: Any) -> Sequence[Any]:
        shape, order = self.outputs(sizes_of(x))[0].shape, [n for n in self.axes if n is not None]
        if order != sorted(order):
            x = ops.transpose(x, [*order, *(n for n in range(len(x.shape)) if n not in order)])
        return [ops.reshape(x, shape)]


def reshaped(builder: Builder, x: Value, kept: int, *sizes: int) -> Value:
    return x if x.shape[kept:] == sizes else builder.add(Reshape(kept=kept, sizes=sizes), x)[0]
