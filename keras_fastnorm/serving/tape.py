"""A capture that runs a model once, and keeps what ran as a plan.

The model's Python does not run again for that plan, as under a trace. So there is no plan if that
Python has seen a tensor's values, or has made a tensor in a way that we did not see.
"""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from keras_fastnorm.backends import BACKEND
from keras_fastnorm.compat import graph_api, keras_api
from keras_fastnorm.graph import functions, guards
from keras_fastnorm.graph.capture import Capture
from keras_fastnorm.graph.choices import name_of
from keras_fastnorm.graph.program import Program
from keras_fastnorm.graph.types import OBJECT
from keras_fastnorm.ops.kernels import Context
from keras_fastnorm.serving import light_calls, lowering
from keras_fastnorm.serving.lowering import Lowering
from keras_fastnorm.serving.plan import (
    FrameworkCall,
    Operand,
    Plan,
    Slot,
    as_array,
    type_of,
    with_masks,
)

_IN_PLACE = operator.attrgetter("iadd", "isub", "imul", "itruediv", "ipow", "imatmul", "iand")(
    operator
)


class Tape(Capture):
    def __init__(self, model: keras.Model, shared: Lowering) -> None:
        super().__init__(model)
        self._shared, self._indices = shared, itertools.count()
        self._steps: list[Any] = []
        self._slots: dict[int, Any] = {}
        # By their ids, the tensors that depend on the inputs. Each is held, to keep its id.
        self._known: dict[int, tuple[Slot, Any]] = {}
        self._problem = ""

    def take(self, arrays: list[np.ndarray], pack: Callable[..., Any]) -> tuple[Any, Plan | str]:
        """Gives the model's results, and the plan or why there is none."""
        tensors = [keras.ops.convert_to_tensor(x.copy()) for x in arrays]
        self._register(tensors)
        with keras_api.new_call_context(self.owner, training=False), BACKEND.no_gradients():
            self._call_context = keras_api.call_context()
            result = self.run(self._call_model, pack(tensors))
        outputs = keras.tree.flatten(result)
        if None in map(type_of, outputs):
            self._give_up("an output is not a dense tensor of numbers")
        if self._problem:
            return keras.tree.map_structure(_as_result, result), self._problem
        found = [self._slot(y) or as_array(y) for y in outputs]
        plan = Plan(self._steps, found, keras.tree.map_structure(lambda _: 0, result))
        return plan.results(self._slots), plan

    def _call_model(self, inputs: Any) -> Any:
        model, graph = self.owner, graph_api.graph_of(self.owner)
        if graph is None or guards.watcher(model):
            return self.call(model, (inputs,), keras_api.with_training(model, {}, False))
        flat = graph_api.standardizer(graph)(inputs)
        if not all(x is None or self._slot(x) for x in flat):  # Keras cast or reshaped an input
            flat = self._call_now(graph_api.standardizer(graph), (inputs,), {}, False)
        shapes = [x if x is None else tuple(x.shape) for x in flat]
        if len(flat) != len(graph.inputs) or not all(map(_fits, shapes, graph.inputs)):
            raise ValueError("The shapes differ.")
        outputs = self.run_graph(graph, flat, graph_api.passed_down(False))
        return graph_api.pack_outputs(graph, outputs, unpack=True)

    def shown(self, value: Any) -> Any:
        value = self.real(value)
        if self._slot(value) or (type(value) in (list, tuple, dict) and self._any_slot(value)):
            self._give_up("a `call` reads a tensor in a way that we can't follow")
        return value

    def _context(self, inputs: list[Any], is_training: bool) -> tuple[Context, tuple[bool, ...]]:
        here, learning = super()._context(inputs, is_training)
        return here._replace(prunes=True, recomputes=True, frozen=True), (False,) * len(learning)

    def _run_program(self, found: Program, values: list[Any], callees: Sequence[Any]) -> None:
        if not lowering.lowers(found):
            self._give_up("a layer trains, or Keras can't tell its output's shape")
        if self._problem:
            return super()._run_program(found, values, callees)
        given = {x.id: values[x.id] for x in found.graph.inputs}
        for x in found.graph.inputs:
            if x.dtype != OBJECT:
                given[x.id] = self._slot(given[x.id]) or as_array(given[x.id])
        for step in self._shared.steps(found, given, self._indices):
            step.run(self._slots)
            self._steps.append(step)
        for y in found.graph.outputs:
            own = given[y.id]
            array = own.array(self._slots) if type(own) is Slot else own
            values[y.id] = keras.ops.convert_to_tensor(array.copy(), y.dtype)
            if type(own) is Slot:
                self._known[id(values[y.id])] = own, values[y.id]

    def _call_now(self, callee: Any, args: Any, kwargs: Any, has_weights: bool) -> Any:
        given = self.real(args), self.real(kwargs)
        flat = keras.tree.flatten(given)
        arguments, pack = list(map(self._operand, flat)), _packer(given)
        result = super()._call_now(callee, *given, has_weights)
        tensors = [y for y in keras.tree.flatten(result) if y is not None]
        is_dynamic, holder = Operand in map(type, arguments), getattr(callee, "__self__", None)
        name = name_of(callee) or "a function"
        if isinstance(holder, keras.Variable) or any([callee is each for each in _IN_PLACE]):
            self._give_up("a `call` changes a variable or a tensor in place")
        elif any(getattr(x, "__closure__", None) for x in flat):
            self._give_up("a `call` passes a function of its own, as to `ops.cond`")
        elif tensors and None not in map(type_of, tensors):
            if is_dynamic or not functions.is_known(callee):
                outputs, lock = self._register(with_masks(result)), self._shared.lock
                call = FrameworkCall(callee, name, arguments, pack, outputs, lock)
                self._steps.append(light_calls.of_layer(callee, call))
        elif any(map(keras.ops.is_tensor, tensors)) and callee is not keras.ops.shape:
            self._give_up("a layer gives something other than dense tensors of numbers")
        elif is_dynamic and not _is_harmless(callee, holder, result):
            self._give_up(f"a `call` hands a tensor to `{name}`, which we can't follow")
        return result

    def _register(self, tensors: list[Any]) -> list[Slot]:
        slots = [Slot(next(self._indices), *(type_of(y) or ((), ""))) for y in tensors]
        for slot, y in zip(slots, tensors, strict=True):
            self._slots[slot.index] = y
            self._known[id(y)] = slot, y
        return slots

    def _slot(self, value: Any) -> Any:
        return self._known.get(id(value), (None,))[0]

    def _any_slot(self, values: Any) -> bool:
        return any(map(self._slot, keras.tree.flatten(values)))

    def _operand(self, x: Any) -> Any:
        mask = keras_api.get_mask(x) if self._slot(x) else None
        return Operand(self._slot(x), self._slot(mask) or mask) if self._slot(x) else x

    def _give_up(self, problem: str) -> None:
        self._problem = self._problem or problem


def _is_harmless(callee: Any, holder: Any, result: Any) -> bool:
    """Whether a plan may skip a call that returned no tensor."""
    if isinstance(holder, keras.Layer):
        return callee.__name__ == "compute_mask" and result is None
    return type(holder) is list or callee in (keras.ops.shape, keras.ops.ndim, keras_api.set_mask)


def _packer(arguments: Any) -> Callable[[list[Any]], Any]:
    structure = keras.tree.map_structure(lambda _: 0, arguments)
    return lambda flat: keras.tree.pack_sequence_as(structure, flat)


def _fits(shape: tuple[int, ...] | None, expected: keras.KerasTensor) -> bool:
    return shape is None or all(m in (None, n) for n, m in zip(shape, expected.shape, strict=True))


def _as_result(y: Any) -> Any:
    return np.array(keras.ops.convert_to_numpy(y)) if keras.ops.is_tensor(y) else y
