"""Keras' own code for a layer or a function, as a node."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from keras_fastnorm.graph.types import Node
from keras_fastnorm.ops.base import Op, Output


class Operand(NamedTuple):
    """Stands for one of a node's tensors among a call's arguments."""

    place: int


@dataclass(frozen=True, kw_only=True)
class Call(Op):
    """Inputs: a Python callable, and the tensors to call it with.

    For `x * 2`, `function` is "Multiply" and `arguments` are `(Operand(0), 2)`. Passes match these.
    """

    name = "call"

    results: tuple[Output, ...]
    function: str = ""  # as Keras names the operation
    arguments: tuple[Any, ...] = ()
    options: tuple[tuple[str, Any], ...] = ()  # its settings and keyword arguments
    moves_data: bool = False  # whether it does no arithmetic, and so suits any precision
    has_weights: bool = False
    reason: str = ""  # why work that we have kernels for runs Keras' own code
    unfused: str = ""  # why an add or an activation isn't fused; follows the layer's name

    @property
    def follows_dtype(self) -> bool:  # type: ignore[override]
        return self.moves_data

    def outputs(self, shape: Any, *others: Any) -> tuple[Output, ...]:
        return self.results

    def reference(self, function: Any, *operands: Any) -> Sequence[Any]:
        result = function(*operands)
        return result if result.__class__ in (list, tuple) else [result]


def is_call(node: Node | None, *functions: str) -> bool:
    return node is not None and isinstance(node.op, Call) and node.op.function in functions


def arguments_of(node: Node) -> list[Any]:
    """A `Call` node's positional arguments, with a `Value` for each tensor."""
    return [_resolved(node, x) for x in node.op.arguments]


def option_of(node: Node, name: str) -> Any:
    return _resolved(node, dict(node.op.options).get(name))


def _resolved(node: Node, argument: Any) -> Any:
    return node.inputs[1 + argument.place] if isinstance(argument, Operand) else argument
