"""Runs a Functional graph by its plan."""

from collections.abc import Callable
from typing import Any

import keras

from keras_fastnorm.backends import BACKEND
from keras_fastnorm.compat import graph_api, keras_api
from keras_fastnorm.fusion import plan, replay, roles
from keras_fastnorm.fusion.patterns import Call
from keras_fastnorm.fusion.turn import Arguments
from keras_fastnorm.ops.recipe import Part
from keras_fastnorm.ops.tensors import is_dense
from keras_fastnorm.patching import undo_log

_Wrap = Callable[[Any], Any]


def install(graph: keras.Function) -> bool:
    def run_graph(inputs: Any, operation_fn: _Wrap = lambda op: op, call_fn: Any = None) -> Any:
        flat = keras.tree.flatten(inputs)
        if (
            call_fn is not None
            or keras_api.in_symbolic_scope()
            or len(flat) != len(graph.inputs)
            or any(isinstance(x, keras.KerasTensor) for x in flat)  # as when it is cloned
        ):
            stock = undo_log.stock(graph, graph_api.RUN)
            return stock(inputs, operation_fn=operation_fn, call_fn=call_fn)
        values = {id(tensor): x for tensor, x in zip(graph.inputs, flat, strict=True)}
        _Pass(values, operation_fn, one_batch=len(flat) == 1).run(plan.plan_of(graph))
        return graph_api.pack_outputs(graph, [values[id(tensor)] for tensor in graph.outputs])

    return undo_log.patch(graph, graph_api.RUN, run_graph)


class _Pass:
    """One run through a plan."""

    def __init__(self, values: dict[int, Any], wrap: _Wrap, one_batch: bool) -> None:
        self._values, self._wrap, self._one_batch = values, wrap, one_batch
        self._situation = replay.situation()
        # Kernels put nothing off where the situation is unknown.
        self._backlog = BACKEND.eager.backlog() if BACKEND.eager and self._situation else None
        self._recipes: dict[int, Any] = {}  # keyed as the values are
        self._parts: dict[int, tuple[Part, ...]] = {}  # of concatenations, likewise
        self._disturbed = False  # whether a user's code may have changed a layer since the start
        # The values that a gradient is likely to pass, where the backend can't tell.
        self._learning: set[int] | None = None
        if (is_taped := BACKEND.is_taped) is not None:
            self._learning = {key for key, x in values.items() if _is_plain(x) and is_taped([x])}

    def run(self, steps: list[plan.Step]) -> None:
        try:
            for step in steps:
                frozen = self._learning is not None and self._is_frozen(step, self._learning)
                holds = step.block and (not self._disturbed or plan.holds(step))
                done = self._run_block(step, frozen) if holds else 0
                for call in step.calls[done:]:
                    self._call(call)
                for key in step.expired:
                    self._values.pop(key, None)
                    self._recipes.pop(key, None)
                    self._parts.pop(key, None)
        finally:
            self._settle()

    @staticmethod
    def _is_frozen(step: plan.Step, learning: set[int]) -> bool:
        """Whether nothing in it or before it learns. If something does, its outputs are noted."""
        for call in step.calls:
            learns = isinstance(call.operation, keras.Layer) and call.operation.trainable_weights
            if learns or not learning.isdisjoint(map(id, call.node.input_tensors)):
                learning.update(id(y) for each in step.calls for y in each.node.outputs)
                return False
        return True

    def _call(self, call: Call) -> None:
        inert = not self._disturbed and roles.is_inert(call.role)
        if not inert:
            self._settle()
        args, kwargs = call.node.arguments.fill_in(self._values)
        outputs = keras.tree.flatten(self._wrap(call.operation)(*args, **kwargs))
        self._values.update(zip(map(id, call.node.outputs), outputs, strict=False))
        if inert and call.role.kind is roles.Kind.JOIN and BACKEND.prunes():
            parts = (Part(self._values.get(id(x)), self._recipes.get(id(x))) for x in call.operands)
            self._parts[id(call.node.outputs[0])] = tuple(parts)
        if not inert:
            self._disturbed, self._situation = True, replay.situation()

    def _run_block(self, step: plan.Step, frozen: bool) -> int:
        """Returns how many of the block's calls it has done."""
        block, values = step.block, self._values
        assert block is not None
        # A batch norm's second operand is its residual.
        first, *others = step.calls[0].operands[: 2 if block.producer else 1]
        x, residual, other = operands = [
            values[id(operand)] if isinstance(operand, keras.KerasTensor) else operand
            for operand in (first, block.residual, others[0] if others else None)
        ]
        if x is None or not all([_is_plain(each) for each in operands if each is not None]):
            return 0
        training = block.norm and graph_api.training_for(block.norm.node, self._wrap)
        backlog = self._backlog if self._situation else None
        if backlog and block.norm and backlog.holds(block.norm.operation.moving_mean):
            backlog.settle()  # a shared norm
        recipe, one_batch = self._recipes.get(id(first)), self._one_batch
        parts = self._parts.get(id(first), ()) if block.join else ()
        given = Arguments(
            x, residual, training, None, True, one_batch, backlog, recipe, other, frozen, parts
        )
        outcome = replay.block(block, given, step.fingerprint.memo, self._situation)
        if outcome is None:
            return 0
        calls = step.calls if outcome.block is block else outcome.block.calls
        key = id(calls[-1].node.outputs[0])
        values[key] = outcome.y
        if outcome.block.recompute:
            self._recipes[key] = outcome.recipe
        if outcome.passed is not None:
            values[id(calls[0].node.outputs[0] if block.adds_first else first)] = outcome.passed
        return len(calls)

    def _settle(self) -> None:
        """Before anyone can look at the moving statistics."""
        if self._backlog:
            self._backlog.settle()


def _is_plain(x: Any) -> bool:
    """Only a layer's own `__call__` knows how to pass a mask on."""
    return keras.ops.is_tensor(x) and is_dense(x) and keras_api.get_mask(x) is None
