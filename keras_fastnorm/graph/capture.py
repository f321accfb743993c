"""Follows a model's calls, and records each one that can be read.

A Functional graph is walked, a nested model or a user's layer is entered, and a stock layer or a
Keras function is read into nodes. Anything else ends the graph so far, and is called as stock on
real tensors. The user's Python runs once, as it would have.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from keras_fastnorm.backends import BACKEND
from keras_fastnorm.compat import graph_api, keras_api
from keras_fastnorm.graph import functions, guards, reading, subclassed
from keras_fastnorm.graph.guards import Guard
from keras_fastnorm.graph.recorder import Break, Lazy, NotDry, Recorder
from keras_fastnorm.ops.kernels import Context
from keras_fastnorm.ops.tensors import dtype_of, known
from keras_fastnorm.patching import undo_log

_MOST_READINGS = 16  # of one layer: training and inference, on a few shapes
_local = threading.local()


class Capture(Recorder):
    def __init__(self, owner: Any, dry: Context | None = None) -> None:
        self._outer = getattr(_local, "capture", None)
        self._call_context = keras_api.call_context()
        super().__init__(owner, graph_api.was_called_first(owner, self._call_context), dry)
        self._watched = guards.watcher_of_all()
        # The source lines at which the innermost subclassed `call` has caused a graph break.
        self._cuts: set[tuple[str, int]] | None = None
        self._following: keras.Layer | None = None  # the layer that owns that `call`

    def run(self, body: Callable[..., Any], *args: Any) -> Any:
        """Runs `body` under this capture, and returns its result with real tensors."""
        if self._outer is not None:
            self._outer.flush()
        _local.capture = self
        try:
            result = body(*args)
            if self.frames is not None:
                self.frames.append(dict(enumerate(keras.tree.flatten(result))))
            return self.real(result)
        finally:
            _local.capture = self._outer
            self.flush()

    def call(self, callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Records `callee(*args, **kwargs)`, or else runs it. Tensors in and out may be lazy."""
        found: Any = ""
        if self._watched:
            found = self._watched
        elif not isinstance(callee, keras.Layer):
            found = self._call_function(callee, args, kwargs)
        elif type(callee) in reading.READERS or reading.passes_through(type(callee)):
            found = self._call_layer(callee, args, kwargs)
        else:
            found = self._enter(callee, args, kwargs)
        return self.call_stock(callee, args, kwargs, found) if type(found) is str else found[0]

    def call_stock(self, callee: Any, args: Any, kwargs: Any, why: str = "") -> Any:
        has_weights = isinstance(callee, keras.Layer) and keras_api.has_weights(callee, True)
        ended_by = None
        if isinstance(callee, reading.EPILOGUES) and why:
            given = [x for x in keras.tree.flatten(args) if x.__class__ is Lazy]
            ended_by = Break(
                callee, why, tuple([self.call_of(x) for x in given if x.tensor is None])
            )
        if self.frames is not None:
            self.frames.append(dict(enumerate(keras.tree.flatten([args, kwargs]))))
        self.flush(not has_weights, ended_by)
        if self.frames is not None:
            self.frames.pop()
        if self.dry:
            raise NotDry
        result = self._call_now(callee, args, kwargs, has_weights)
        self._watched = guards.watcher_of_all()
        return result

    def call_in_place(self, function: Any, in_place: Any, target: Any, other: Any) -> Any:
        """Handles `target += other` and the like. An unread lazy target is just renumbered."""
        if type(target) is Lazy and not self._watched and self.is_unread(target):
            found = self._call_function(function, (target, other), {})
            if (
                not isinstance(found, str)
                and found[0].type == target.type
                and target.tensor is None
            ):
                target.id = found[0].id
                return target
        return self.call_stock(in_place, (target, other), {})

    def _call_now(self, callee: Any, args: Any, kwargs: Any, has_weights: bool) -> Any:
        args, kwargs, autocast = self.real(args), self.real(kwargs), self.autocast
        if autocast is None:
            return callee(*args, **kwargs)
        given = [x for x in keras.tree.flatten([args, kwargs]) if keras.ops.is_tensor(x)]
        is_deep = not any([autocast.is_raw(x) for x in given if "float" in dtype_of(x)])
        before, autocast.is_deep = autocast.is_deep, is_deep and bool(given)
        try:
            result = callee(*args, **kwargs)
        finally:
            is_deep, autocast.is_deep = autocast.is_deep, before
        for y in keras.tree.flatten(result) if is_deep or has_weights else ():
            if keras.ops.is_tensor(y):
                autocast.note_deep(y)
        return result

    # The next three methods return `(result,)`, or a string: why the call can't be recorded.

    def _call_function(self, function: Any, args: Any, kwargs: Any) -> tuple[Any] | str:
        given: list[Any] = []
        if not functions.is_known(function):
            return ""
        arguments, variables = functions.with_slots((args, kwargs), given), {}
        for index, x in enumerate(given):
            if isinstance(x, keras.Variable):
                self.before_variable(x)
                variables[index], given[index] = x, keras_api.autocast_tensor(x)
                if self.autocast is not None:
                    self.autocast.note_deep(given[index])
        operands = self.operands(given, with_masks=True)
        if operands is None and not all(
            [isinstance(x, np.ndarray) or keras.ops.is_tensor(x) for x in given]
        ):
            return ""
        operands = operands or []
        types = tuple([x.type for x in operands])
        if function is keras.ops.cast and operands and _changes_nothing(types[0][1], arguments):
            return (given[0],)
        found = functions.read(function, arguments, types) if operands or not given else None
        # A view may be the same object as its operand, and so have that one's mask.
        if found and (found.template.is_fresh or all([x.mask is None for x in operands])):
            self._variables |= {operands[index].id: x for index, x in variables.items()}
            if self._following is not None:
                self._callers[len(self._calls)] = self._following
            return (self.record(function, found, operands),)
        if self.dry or self.frames is not None or any([self.is_pending(x) for x in given]):
            return ""
        # The call reads no pending result, so it can run now without a graph break.
        return (self._call_now(function, args, kwargs, False),)

    def _call_layer(self, layer: Any, args: Any, kwargs: Any) -> tuple[Any] | str:
        guard, is_softmax = self._guard(layer), layer.__class__ is keras.layers.Softmax
        mask = kwargs["mask"] if "mask" in kwargs else None  # noqa: SIM401
        if is_softmax and len(args) == 2 and "mask" not in kwargs:
            args, kwargs = args[:1], {**kwargs, "mask": args[1]}
        if guard.watched or not layer.built or len(args) != 1:
            return guard.watched
        if type(layer) in reading.WITH_KERNELS and not undo_log.is_changed(layer, "call"):
            return ""
        if mask is not None and not (is_softmax and self.frames is None):
            return "is given a mask"
        training = keras_api.training_for(layer, kwargs, self._call_context)
        found = self._record_layer(guard, args[0], kwargs, training, False)
        if mask is not None and not isinstance(found, str):
            found[0].mask = mask  # Keras propagates a mask that was passed as an argument
        return found

    def _enter(self, layer: Any, args: Any, kwargs: Any) -> tuple[Any] | str:
        """Does what `Layer.__call__` would for inputs with no masks, and follows the `call`."""
        if isinstance(layer, reading.EPILOGUES):
            return f"is a subclass ({type(layer).__name__})"
        graph = graph_api.graph_of(layer)
        if graph is None:
            can_follow = self.frames is None and not subclassed.why_not_captured(layer)
        else:
            can_follow = undo_log.is_changed(graph, graph_api.RUN)
        if not can_follow or not layer.built or guards.watcher(layer):
            return ""
        given: list[Any] = []
        if graph is not None and len(args) == 1 and type(args[0]) is dict:
            args = ({name: args[0][name] for name in sorted(args[0], key=str)},)
        arguments = functions.with_slots((args, kwargs), given)
        operands = self.operands(given)
        types = [(known(x.type[0]), x.type[1]) for x in operands or ()]
        if not operands or not graph_api.needs_only_its_call(
            layer, arguments, functions.Slot.TENSOR, types
        ):
            return ""
        del operands
        args, kwargs = functions.filled(arguments, iter(given))
        with self._inside(layer):
            training = keras_api.training_for(layer, kwargs, self._call_context)
            if graph is not None:
                outputs = self.run_graph(graph, given, graph_api.passed_down(training))
                return (graph_api.pack_outputs(graph, outputs, unpack=True),)
            kwargs = keras_api.with_training(layer, kwargs, training)
            return (self.follow(layer, args, kwargs),)

    def follow(self, layer: keras.Layer, args: Any, kwargs: Any) -> Any:
        """Runs the `call` of a user's layer."""
        before, self._cuts, self._following = (self._cuts, self._following), set(), layer
        if not self.dry:
            undo_log.record_of(layer).last = None
        try:
            return subclassed.call(self, type(layer).call, (layer, *args), kwargs)
        except Exception as error:
            if self.dry:  # the code may need a framework's tensors, and not symbolic ones
                raise NotDry from error
            raise
        finally:
            if not self.dry:
                undo_log.memory(layer)["cuts"] = self._cuts
            self._cuts, self._following = before

    def _before_running(self) -> None:
        if self._cuts is not None:
            self._cuts.add(subclassed.running_line())

    @contextlib.contextmanager
    def _inside(self, layer: keras.Layer) -> Iterator[None]:
        before = self._call_context
        with keras_api.inside_call(layer) as self._call_context:
            try:
                yield
            finally:
                self._call_context = before

    def call_own(self, layer: keras.Layer, first: Any, kwargs: Any) -> tuple[Any] | str:
        """Records a layer from inside its own patched `call`. Returns `(result,)` or why not."""
        guard = self._guard(layer)
        if guard.altered:
            return f"it {guard.altered}"
        return self._record_layer(guard, first, kwargs, kwargs.get("training"), True)

    def _record_layer(
        self, guard: Guard, first: Any, kwargs: Any, training: Any, is_called: bool
    ) -> tuple[Any] | str:
        """`is_called` means that the layer's `__call__` is running, and handles casts and masks."""
        layer, is_list = guard.layer, first.__class__ in (list, tuple)
        form: tuple[str, ...] = ("list" if is_list else "one",)
        given = [*first] if is_list else [first]
        for name in kwargs:
            if name != "training" and kwargs[name] is not None:
                form, given = (*form, name), [*given, kwargs[name]]
        if training.__class__ not in reading.CONSTANTS:
            return "it is given a tensor as `training`"
        if isinstance(layer, keras.layers.BatchNormalization):
            self.before_norm(layer, bool(training) and layer.trainable)
        passes_mask = guard.passes_masks and len(given) == 1 and not is_called
        operands = self.operands(given, is_called or passes_mask)
        if not operands:
            return "its input is not a dense tensor" if is_called else "is given a masked tensor"
        key = form, tuple([x.type for x in operands]), training, is_called
        found: Any = guard.memo[key] if key in guard.memo else _read(guard, key)
        if type(found) is str:
            return found
        result = self.record(layer, found, operands)
        result.mask = operands[0].mask if passes_mask else None
        return (result,)

    def _guard(self, layer: keras.Layer) -> Any:
        if self.frames is not None:  # torch.compile guards whatever it reads, so we needn't
            return guards.Unguarded(layer)
        record = undo_log.record_of(layer)
        guard = record.guard
        if guard is None or not guard.holds(layer):
            guard = record.guard = Guard(layer)
        return guard

    def run_graph(self, graph: keras.Function, inputs: list[Any], passed: Any) -> list[Any]:
        """Calls each node of a Functional graph. `passed` goes to the layers that take it."""
        values = {id(tensor): x for tensor, x in zip(graph.inputs, inputs, strict=True)}
        if self.frames is not None:
            self.frames.append(values)
        args: tuple[Any, ...]
        kwargs: dict[str, Any]
        for node, only, keys, expired in _schedule(graph):
            callee = node.operation
            if type(only) is int:
                args, kwargs = (values[only],), {}
            elif only:  # `fill_in` would take a hundred Python calls for a list
                args, kwargs = ([values[key] for key in only],), {}
            else:
                args, kwargs = node.arguments.fill_in(values)
            for key in expired:
                del values[key]
            if passed:
                kwargs = graph_api.with_passed(callee, kwargs, passed)
            try:
                y = self.call(callee, args, kwargs)
            except NotDry:
                y = [graph_api.stand_in(tensor) for tensor in node.outputs]
            outputs = [y] if y.__class__ is Lazy else keras.tree.flatten(y)
            for key, y in zip(keys, outputs, strict=False):
                if key is not None:
                    values[key] = y
            args, kwargs, outputs, y = (), {}, [], None  # a held result stays a graph output
        if self.frames is not None:
            self.frames.pop()
        return [values[id(tensor)] for tensor in graph.outputs]


def _changes_nothing(dtype: str, arguments: Any) -> bool:
    """Whether a call of `ops.cast` asks for the dtype that its tensor already has."""
    args, kwargs = arguments
    return args[:1] == (functions.Slot.TENSOR,) and [*args[1:], *kwargs.values()] == [dtype]


def _read(guard: Guard, key: Any) -> reading.Reading | str:
    layer, (form, types, training, is_called) = guard.layer, key
    dtypes = [dtype for _, dtype in types[:1]] + [
        t for _, t in types[1:] if "mask" not in form or "float" in t
    ]
    if not is_called and any([dtype != layer.compute_dtype for dtype in dtypes]):
        found: reading.Reading | str = f"computes in {layer.compute_dtype}"
    else:
        found = reading.read_layer(layer, form, types, training)
    if not is_called and not isinstance(found, str) and found.touches_more:
        found = "runs code of its own"
    is_dense = isinstance(layer, keras.layers.Dense | keras.layers.EinsumDense)
    if is_dense or not keras_api.lora_of(layer):  # a LoRA conv's kernel is new in each call
        if len(guard.memo) >= _MOST_READINGS:
            guard.memo.clear()
        guard.memo[key] = found
    return found


@BACKEND.constant
def _schedule(graph: keras.Function) -> list[tuple[Any, Any, list[int | None], list[int]]]:
    """Each node, with the ids of its sole argument, its used outputs and its last-used inputs."""
    memory = undo_log.memory(graph)
    if "schedule" not in memory:
        needed, schedule = set(map(id, graph.outputs)), []
        for node in reversed(graph_api.nodes_of(graph)):
            keys = [id(y) if id(y) in needed else None for y in node.outputs]
            expired = set(map(id, node.input_tensors)) - needed
            needed |= expired
            schedule.append((node, graph_api.only_argument(node), keys, list(expired)))
        memory["schedule"] = schedule[::-1]
    return memory["schedule"]
