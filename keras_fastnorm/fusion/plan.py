"""Turns a Functional graph into blocks, and the order in which they run.

Only an output with a single use is merged, so nothing is computed twice, and whatever is used
elsewhere keeps its value and its gradient. `sharing` then looks at those with several uses.
"""

import collections
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import keras

from keras_fastnorm.backends import BACKEND
from keras_fastnorm.compat import graph_api, keras_api
from keras_fastnorm.fusion import patterns, sharing
from keras_fastnorm.fusion.fingerprint import Fingerprint
from keras_fastnorm.fusion.patterns import Block, Call, Stop
from keras_fastnorm.fusion.roles import READERS, Kind, role_of
from keras_fastnorm.patching import undo_log


class Step(NamedTuple):
    calls: list[Call]
    block: Block | None  # None for one call that runs as it is
    expired: list[int]  # the ids of the tensors that no later step needs
    fingerprint: Fingerprint


def plan_of(graph: keras.Function) -> list[Step]:
    """Made again whenever a layer has changed in a way that matters to it."""
    _renew(graph)
    steps: list[Step] = undo_log.memory(graph)["plan"]
    if BACKEND.is_compiling():
        for step in steps:
            for call in step.calls:
                role_of(call.operation)  # so that the compiler watches all that a role depends on
    return steps


@BACKEND.constant
def _renew(graph: keras.Function) -> None:
    memory = undo_log.memory(graph)
    if "plan" not in memory or not all(map(holds, memory["plan"])):
        calls = [call_of(n, graph_api.operation_of(graph, n)) for n in graph_api.nodes_of(graph)]
        memory["plan"] = _make(calls, graph.outputs)


def holds(step: Step) -> bool:
    if BACKEND.is_compiling():
        return _has_same_roles(step)
    if step.fingerprint.matches():
        return True
    same = _has_same_roles(step)
    if same:
        step.fingerprint.take()
    return same


def _has_same_roles(step: Step) -> bool:
    return all(role_of(call.operation) == call.role for call in step.calls)


def call_of(node: Any, operation: Any) -> Call:
    role, objection = role_of(operation), ""
    if graph_api.is_given_mask(node):
        objection = "is given a mask"
    elif graph_api.is_given_training(node) and role.kind is not Kind.NORM:
        objection = "is given `training`"
    call = Call(operation, role, graph_api.operands(node), node, objection)
    return patterns.gated(call) if role.kind is Kind.GATE and not objection else call


def _make(calls: Sequence[Call], outputs: Sequence[Any]) -> list[Step]:
    users: dict[int, list[Call | None]] = collections.defaultdict(list)
    for call in calls:
        for tensor in call.node.input_tensors:
            users[id(tensor)].append(call)
    for tensor in outputs:
        users[id(tensor)].append(None)
    order = _Order(calls)
    blocks: dict[int, Block] = {}  # by the id of their outputs
    for call in calls:
        block = _take_into_a_block(call, blocks, users, order)
        if block := block or (None if call.obstacle else patterns.begin(call)):
            blocks[id(call.node.outputs[0])] = block
    blocks = {key: block for key, block in blocks.items() if block.producer or block.norm}

    placed = {id(call): (index, call) for index, call in enumerate(calls)}
    work: list[tuple[int, Call | Block]] = []
    for key, block in blocks.items():
        for call in block.calls:
            del placed[id(call)]
        if len(users[key]) > 1:
            block = _noting_other_uses(block, key, users[key])
        work.append((order.place(block), block))
    ordered = [entry for _, entry in sorted([*work, *placed.values()], key=lambda x: x[0])]

    steps = []
    for entry in sharing.arrange(ordered, outputs):
        own, block = (entry.calls, entry) if isinstance(entry, Block) else ([entry], None)
        steps.append(Step(own, block, [], _fingerprint(own)))
    last_use = {id(x): step for step in steps for c in step.calls for x in c.node.input_tensors}
    for key, step in last_use.items():
        if None not in users[key]:
            step.expired.append(key)
    return steps


def _fingerprint(calls: Sequence[Call]) -> Fingerprint:
    """The role of any other layer follows from its class, and it may hold anything."""
    known = (c for c in calls if c.role.kind is not Kind.OTHER or type(c.operation) in READERS)
    return Fingerprint([call.operation for call in known])


class _Order:
    """A norm has state, so a block runs where its norm did, unless its residual comes later."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self._calls = calls
        self._made = {id(x): i for i, call in enumerate(calls) for x in call.node.outputs}

    def _index(self, call: Call) -> int:
        return self._made[id(call.node.outputs[0])]

    def place(self, block: Block) -> int:
        own = self._index(block.norm or block.calls[-1])
        waits = block.residual is not None and self._made.get(id(block.residual), -1) > own
        return self._index(block.followers[0]) if waits else own

    def allows(self, block: Block) -> bool:
        """Whether the calls that the norm would wait for can't tell."""
        if block.norm is None:
            return True
        norm, *passed = self._calls[self._index(block.norm) : self.place(block) + 1]
        return not passed or not any(
            graph_api.is_given_training(call.node)
            or (call is not norm and call.operation is norm.operation)
            or (isinstance(call.operation, keras.Layer) and keras_api.children(call.operation))
            for call in (norm, *passed)
        )


def _take_into_a_block(
    call: Call, blocks: dict[int, Block], users: dict[int, list[Call | None]], order: _Order
) -> Block | None:
    """Of two norms before an add, the later operand takes it."""
    for index, operand in reversed(list(enumerate(call.operands))):
        key = id(operand)
        if key not in blocks or len(users[key]) > 1:
            continue
        grown = patterns.grow(blocks[key], call, index)
        if not patterns.has_grown(grown, call):
            blocks[key] = grown
        elif order.allows(grown):
            del blocks[key]
            return grown
        else:
            stop = Stop(call.operation, "waits for a layer that must run after the norm")
            blocks[key] = replace(blocks[key], stop=stop)
    return None


def _noting_other_uses(block: Block, key: int, users: Sequence[Call | None]) -> Block:
    for user in filter(None, users):
        for index, operand in enumerate(user.operands):
            if not block.stop and id(operand) == key:
                grown = patterns.grow(block, user, index)
                if grown.followers and patterns.has_grown(grown, user):
                    stop = Stop(user.operation, "has an input that is used elsewhere")
                    return replace(block, stop=stop)
    return block
