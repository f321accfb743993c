"""Keras' own code for a layer or a function, as a node."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from keras_fastnorm.ops.base import Op, Output


@dataclass(frozen=True, kw_only=True)
class Call(Op):
    """Of a Python callable and the tensors that it is given."""

    name = "call"

    results: tuple[Output, ...]
    moves_data: bool = False  # whether it does no arithmetic, and so suits any precision
    has_weights: bool = False
    reason: str = ""  # why a layer that we have kernels for runs Keras' own code
    unfused: str = ""  # why an add or an activation can't be an epilogue; reads on from its name

    @property
    def follows_dtype(self) -> bool:  # type: ignore[override]
        return self.moves_data

    def outputs(self, shape: Any, *others: Any) -> tuple[Output, ...]:
        return self.results

    def reference(self, function: Any, *operands: Any) -> Sequence[Any]:
        result = function(*operands)
        return result if result.__class__ in (list, tuple) else [result]
