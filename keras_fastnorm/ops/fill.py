"""A constant in place of a weight that a layer leaves out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from keras import ops

from keras_fastnorm.graph.types import Value
from keras_fastnorm.ops.base import Op, Output
from keras_fastnorm.ops.builder import Builder
from keras_fastnorm.ops.cast import Cast


@dataclass(frozen=True, kw_only=True)
class Fill(Op):
    name = "fill"
    follows_dtype = False

    shape: tuple[int, ...]
    value: float

    def outputs(self, shape: Any, *others: Any) -> tuple[Output, ...]:
        return (Output(self.shape, "float32"),)

    def reference(self) -> Sequence[Any]:
        return [ops.full(self.shape, self.value, "float32")]


def vector(builder: Builder, variable: Any, shape: tuple[int, ...], default: float) -> Value:
    """A norm's weight in float32, as its kernels take it."""
    if variable is None:
        return builder.add(Fill(shape=shape, value=default))[0]
    weight = builder.weight(variable)
    return weight if weight.dtype == "float32" else builder.add(Cast(dtype="float32"), weight)[0]
