"""What passes share: building a new graph from an old one, and asking about kernels."""

import collections
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from keras_fastnorm.graph.types import Graph, Node, Note, Value
from keras_fastnorm.ops import kernels
from keras_fastnorm.ops.base import Op
from keras_fastnorm.ops.kernels import Context, Kernel, Route


class Target(NamedTuple):
    """The kernels that a graph can run on, here and now."""

    table: Mapping[type, Sequence[Kernel]]
    context: Context

    def select(self, node: Node) -> tuple[Kernel | None, Route]:
        return kernels.select(self.table.get(type(node.op), ()), node, self.context)

    def route(self, node: Node) -> str:
        return self.select(node)[1].name

    def supports(self, new: Node, old: Node) -> bool:
        """Whether `new` has a kernel, and one that is no worse than that of `old`."""
        after, before = self.select(new)[0], self.select(old)[0]
        if after is None or before is None:
            return after is not None
        order = self.table[type(new.op)]
        return order.index(after) <= order.index(before)


class Editor:
    """A pass walks the old graph's nodes in order, and adds each as it is or changed."""

    def __init__(self, graph: Graph) -> None:
        self.outputs = {y.id for y in graph.outputs}
        self.users: dict[int, list[Node]] = collections.defaultdict(list)  # one entry for each use
        for node in graph.nodes:
            for x in filter(None, node.own_inputs):
                self.users[x.id].append(node)
        ids = [*self.users, *(y.id for node in graph.nodes for y in node.outputs)]
        self._ids = itertools.count(max(ids, default=0) + 1)
        self._old, self._notes = graph, list(graph.notes)
        self._nodes: dict[int, Node] = {}  # by their ids, in order
        self._makers: dict[int, Node] = {}

    def add(self, *nodes: Node) -> None:
        for node in nodes:
            self._nodes[id(node)] = node
            self._makers.update(dict.fromkeys([y.id for y in node.outputs], node))

    def remove(self, node: Node) -> None:
        del self._nodes[id(node)]

    def maker(self, value: Value | None, kind: Any = Op) -> Node | None:
        """The added node that produces `value` as its first output, if its op is a `kind`."""
        node = value and self._makers.get(value.id)
        fits = value and node and node.outputs[0].id == value.id and isinstance(node.op, kind)
        return node if fits else None

    def only_maker(self, value: Value) -> Node | None:
        """As `maker`, but None unless the value has exactly one use."""
        return self.maker(value) if self.is_used_once(value) else None

    def is_used_once(self, value: Value) -> bool:
        return len(self.users[value.id]) == 1 and value.id not in self.outputs

    def like(self, value: Value, **changes: Any) -> Value:
        """A copy of `value` with a fresh id."""
        return value._replace(id=next(self._ids), **changes)

    def note(self, host: Node, guest: Node, text: str, fused: bool = True) -> None:
        self._notes.append(Note(host.call, guest.call, text, fused))

    def absorb(self, host: Node, text: str, *guests: Node) -> None:
        """Removes `guests`, which are fused into `host`. `report` labels the fusion `text`."""
        if text:
            self.note(host, host, text)
        for guest in guests:
            self.remove(guest)
            self.note(host, guest, "")

    def append(self, host: Node, op: Op, *inputs: Value | None) -> Value:
        """Adds a new node for the host's call, and gives its first output."""
        x, learns = (*inputs, None)[0], any(each and each.learns for each in inputs)
        found = op.outputs(x.shape if x else (), *inputs[1:])
        dtypes = [y.dtype or (x.dtype if x else "") for y in found]
        outputs = tuple(
            Value(next(self._ids), y.shape, dtype, learns=learns)
            for y, dtype in zip(found, dtypes, strict=True)
        )
        self.add(Node(op, inputs, outputs, host.call))
        return outputs[0]

    def rename(self, new: Value, old: Value) -> None:
        """Makes the node that produces `new` produce `old` instead, and moves it to the end."""
        node = self._makers[new.id]
        self.remove(node)
        self.add(giving(node, old))

    def graph(self) -> Graph:
        return Graph(tuple(self._nodes.values()), self._old.outputs, tuple(self._notes))


def changed(node: Node, inputs: Mapping[int, Value | None] = {}, **attributes: Any) -> Node:
    """A copy of the node with these op attributes, and with `inputs` replaced by position."""
    op = replace(node.op, **attributes) if attributes else node.op
    given = tuple(inputs.get(place, x) for place, x in enumerate(node.inputs))
    return node._replace(op=op, inputs=given)


def giving(node: Node, y: Value, *more: Value) -> Node:
    """A copy of the node with `y` as its first output, and `more` outputs appended."""
    return node._replace(outputs=(y, *node.outputs[1:], *more))
