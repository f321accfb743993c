"""Records calls in place of running them, and runs them as one program when a result is needed."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras

from keras_fastnorm.backends import BACKEND
from keras_fastnorm.compat import keras_api
from keras_fastnorm.graph import autocast, compiler, program
from keras_fastnorm.graph.program import Program
from keras_fastnorm.graph.reading import Reading, Template, named
from keras_fastnorm.native import trials
from keras_fastnorm.ops import kernels, tensors
from keras_fastnorm.ops.kernels import Context
from keras_fastnorm.ops.tensors import Shape, known
from keras_fastnorm.passes.precision import Precision
from keras_fastnorm.patching import undo_log

# An undo-log key. The graphs of a layer that has it are captured, but use no kernel of ours.
NO_KERNELS = "no kernels"


@BACKEND.constant
def _bfloat16_tile() -> str:
    return trials.bfloat16_tile()


class NotDry(Exception):
    """Raised when a dry run reaches code that needs real tensors."""


class Lazy:
    """The result of a recorded call. It never reaches a framework or a user's objects."""

    __slots__ = ("__weakref__", "id", "mask", "tensor", "type")

    def __init__(self, index: int, shape: Shape, dtype: str) -> None:
        self.id, self.type = index, (shape, dtype)
        self.tensor: Any = None  # until it has been computed
        self.mask: Any = None  # the Keras mask that the tensor has, or will get


class Break(NamedTuple):
    """The call that could not be recorded, and so ended a graph."""

    callee: Any
    why: str  # a phrase to follow the callee's name, such as "has a hook"
    calls: tuple[int, ...]  # the recorded calls that produced its operands


class Run(NamedTuple):
    """One run of a program, as `report` reads it."""

    program: Program
    callees: list[Any]  # the layer or the function of each call
    ended_by: Break | None
    callers: dict[int, Any]  # for each call of a function, the layer whose `call` made it
    is_training: bool

    def notable(self) -> list[tuple[Any, int]]:
        """(layer, call) for each function call in a layer's `call` that a pass has remarked on."""
        return [(self.callers[call], call) for call in self.program.notable if call in self.callers]


class Recorder:
    """Holds the calls since the last flush, and the tensors that they read.

    Attributes:
        is_outermost: Whether what it computes may be the outputs of the model that was called.
        dry: If set, nothing runs, tensors are symbolic, and this is the context to compile for.
        frames: Dicts of the live results, under torch.compile, where weak references don't expire.
    """

    def __init__(self, owner: Any, is_outermost: bool, dry: Context | None = None) -> None:
        self.owner, self.is_outermost, self.dry = owner, is_outermost, dry
        self.autocast = autocast.current()
        self._is_training = keras_api.called_for_training()  # an inner call may change it
        self.frames: list[dict[int, Any]] | None = [] if BACKEND.reads_python() else None
        self.runs: list[Run] = []  # kept only in a dry run
        self._reset()

    def _reset(self) -> None:
        self._calls: list[tuple[Template, tuple[int, ...], int]] = []
        self._callees: list[Any] = []
        self._callers: dict[int, Any] = {}
        self._variables: dict[int, Any] = {}  # by the id of the value read from each
        self._values: list[Any] = [self.autocast and self.autocast.scale]  # by their ids
        self._inputs: list[int] = []
        self._operands: dict[int, Lazy] = {}  # the input tensors, by `id(tensor)`
        self._results: list[Any] = []  # weak references
        self._norms: dict[int, bool] = {}  # by `id(norm)`, whether this graph updates it

    def operands(self, given: Sequence[Any], with_masks: bool = False) -> list[Lazy] | None:
        """Each of `given` as a `Lazy`. None unless all are dense, and unmasked or `with_masks`."""
        found = []
        for x in given:
            if x.__class__ is not Lazy or x.tensor is not None:
                x = self._input(x.tensor if x.__class__ is Lazy else x)
            if x is None or (x.mask is not None and not with_masks):
                return None
            found += [x]
        return found

    def _input(self, x: Any) -> Lazy | None:
        key = id(x) if self.frames is None else len(self._values)  # torch.compile has no `id`
        if key not in self._operands:
            if self.dry and isinstance(x, keras.KerasTensor):
                shape = x.shape if tensors.is_dense(x) else None
            else:
                plain = keras.ops.is_tensor(x) and tensors.is_dense(x)
                shape = BACKEND.shape_of(x) if plain else None
            if shape is None:
                return None
            index = len(self._values)
            self._operands[key] = Lazy(index, named(shape, index), tensors.dtype_of(x))
            self._operands[key].mask = None if self.dry else keras_api.get_mask(x)
            self._inputs.append(index)
            self._values.append(x)
        return self._operands[key]

    def before_norm(self, norm: keras.Layer, updates: bool) -> None:
        """Flushes if a norm's second call would see stale statistics, as updates run last."""
        if id(norm) in self._norms and (updates or self._norms[id(norm)]):
            self.flush(is_last=False)
        self._norms[id(norm)] = updates

    def before_variable(self, variable: keras.Variable) -> None:
        if not variable.trainable and True in self._norms.values():
            self.flush()

    def record(self, callee: Any, reading: Reading, operands: Sequence[Lazy]) -> Any:
        template, start = reading.template, len(self._values)
        offset, results = start - len(operands), []
        self._calls += [(template, tuple([x.id for x in operands]), start)]
        self._callees += [callee]
        self._values += reading.values
        for index in template.weights:
            self._inputs += [offset + index]
        for y in template.results:
            results += [Lazy(offset + y.id, named(y.shape, offset + y.id), y.dtype)]
        if self.frames is None:
            self._results += map(weakref.ref, results)
        return results if template.is_list else results[0]

    def call_of(self, result: Lazy) -> int:
        """The index of the recorded call that produces a pending result."""
        return sum([start <= result.id for _, _, start in self._calls]) - 1

    @staticmethod
    def is_pending(value: Any) -> bool:
        return value.__class__ is Lazy and value.tensor is None

    def is_unread(self, result: Lazy) -> bool:
        """Whether it is pending, will have memory of its own, and is no other call's operand."""
        for template, operands, start in reversed(self._calls if result.tensor is None else ()):
            if start <= result.id:
                return template.is_fresh
            if result.id in operands:
                break
        return False

    def real(self, value: Any) -> Any:
        """`value` with each `Lazy` in it computed. A list or a dict is changed in place."""
        cls = value.__class__
        if cls is Lazy:
            if value.tensor is None:
                self.flush()
            return value.tensor
        if cls is tuple or cls is list or cls is dict:
            return self._real_items(value, set())
        if isinstance(value, keras.Variable):
            self.before_variable(value)
        return value

    def shown(self, value: Any) -> Any:
        """As `real`, for tensors that go to arbitrary code. Serving's `Tape` overrides it."""
        return self.real(value)

    def _real_items(self, items: Any, seen: set[int]) -> Any:
        if id(items) in seen:  # a list that holds itself
            return items
        changes = {}
        for key, x in items.items() if type(items) is dict else enumerate(items):
            nested = type(x) in (tuple, list, dict)
            found = self._real_items(x, seen | {id(items)}) if nested else self.real(x)
            if found is not x:
                changes[key] = found
        if type(items) is tuple:
            return tuple([changes.get(i, x) for i, x in enumerate(items)]) if changes else items
        for key, found in changes.items():
            items[key] = found
        return items

    def flush(self, is_last: bool = True, ended_by: Break | None = None) -> None:
        """Runs what has been recorded. Its outputs are the results that Python still holds."""
        calls, callees, values, inputs = self._calls, self._callees, self._values, self._inputs
        live = self._live()
        callers, variables = self._callers, self._variables
        precision = self._precision(is_last) if calls else None
        self._reset()
        if not calls:
            return
        self._before_running()
        is_training = self._is_training or keras_api.called_for_training()
        context, learning = self._context(
            [variables[i] if i in variables else values[i] for i in inputs], is_training
        )
        route = "stock" if undo_log.is_changed(self.owner, NO_KERNELS) else kernels.forced()
        outputs = tuple(sorted({y.id for y in live}))
        key = compiler.Key(
            tuple(calls), outputs, tuple(inputs), learning, context, route, precision
        )
        found = compiler.compile_calls(key) if self.dry else compiler.program_for(self.owner, key)
        self._note(Run(found, callees, ended_by, callers, is_training))
        if not self.dry:
            self._run_program(found, values, callees)
        if self.autocast is not None and found.has_casts:
            self.autocast.has_cast = True
        for y in live:
            shape, dtype = y.type
            y.tensor = keras.KerasTensor(known(shape), dtype) if self.dry else values[y.id]
            if self.autocast is not None and y.id not in found.raw:
                self.autocast.note_deep(y.tensor)
        for y in live:
            if y.mask is not None and not self.dry:
                keras_api.set_mask(y.tensor, y.mask.tensor if y.mask.__class__ is Lazy else y.mask)

    def _run_program(self, found: Program, values: list[Any], callees: Sequence[Any]) -> None:
        program.run(found, values, callees)

    def _before_running(self) -> None:
        pass

    def _live(self) -> list[Lazy]:
        if self.frames is None:
            return [y for y in [result() for result in self._results] if y is not None]
        held = [y for frame in self.frames for y in frame.values()]
        return [y for y in held if y.__class__ is Lazy and y.tensor is None]

    def _context(self, inputs: list[Any], is_training: bool) -> tuple[Context, tuple[bool, ...]]:
        if self.dry:
            return self.dry, tuple([getattr(x, "trainable", False) for x in inputs])
        return BACKEND.context(inputs, is_training), BACKEND.learning(inputs)

    def _precision(self, is_last: bool) -> Precision | None:
        if (found := self.autocast) is None:
            return None
        raw = [x.id for x in self._operands.values() if found.is_raw(self._values[x.id])]
        pinned = [call for call, callee in enumerate(self._callees) if found.is_pinned(callee)]
        scale = None if found.scale is None else 0
        is_last = is_last and self.is_outermost
        tile = _bfloat16_tile() if found.dtype == "bfloat16" else ""
        return Precision(found.dtype, scale, tuple(raw), is_last, tuple(pinned), tile)

    def _note(self, run: Run) -> None:
        if self.dry:
            self.runs.append(run)
        elif not BACKEND.is_compiling():
            undo_log.note_run(run, run.callees, run.notable())
