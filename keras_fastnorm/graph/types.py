"""A graph of ops. It is plain data: it holds no tensor and no layer, only numbers for them."""

from typing import Any, NamedTuple

from keras_fastnorm.ops.base import PROLOGUE_INPUTS, Op

OBJECT = "object"  # the dtype of an input that is a layer or a function


class Value(NamedTuple):
    id: int
    shape: tuple[Any, ...]  # numbers, and symbols for unknown sizes
    dtype: str
    is_weight: bool = False
    learns: bool = False  # whether a gradient is likely to be taken through it

    def __str__(self) -> str:
        sizes = "" if self.dtype == OBJECT else f"[{', '.join(map(str, self.shape))}]"
        return f"%{self.id}: {self.dtype}{sizes}"


class Node(NamedTuple):
    op: Any  # an Op
    inputs: tuple[Any, ...]  # Values, and None for one that is left out
    outputs: tuple[Value, ...]
    call: int = -1  # the index of the recorded call that it came from

    @property
    def own_inputs(self) -> tuple[Any, ...]:
        """The inputs, without the prologue's tensors."""
        return self.inputs[:-PROLOGUE_INPUTS] if self.op.prologue else self.inputs

    def __str__(self) -> str:
        inputs = ["_" if x is None else f"%{x.id}" for x in self.inputs]
        defaults = vars(Op) | vars(type(self.op))
        settings = vars(self.op).items()
        inputs += [f"{k}={v}" for k, v in settings if k not in defaults or defaults[k] != v]
        call = f"{self.op.name}({', '.join(inputs)})"
        return f"{', '.join(map(str, self.outputs))} = {call}" if self.outputs else call


class Note(NamedTuple):
    """What a pass found out about a recorded call, for the report."""

    call: int
    other: int
    text: str  # the role of call `other` in `call`'s kernel, such as "relu"; or why it has none
    fused: bool = True


class Graph(NamedTuple):
    """Nodes in topological order. The inputs are the values that no node produces."""

    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]
    notes: tuple[Note, ...] = ()

    @property
    def inputs(self) -> list[Value]:
        made = {y.id for node in self.nodes for y in node.outputs}
        used = {x.id: x for node in self.nodes for x in node.inputs if x and x.id not in made}
        return list(used.values())

    def __str__(self) -> str:
        lines = [f"input {x}" for x in self.inputs] + [str(node) for node in self.nodes]
        return "\n".join([*lines, f"return {', '.join(f'%{y.id}' for y in self.outputs)}"])
