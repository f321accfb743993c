"""Runs Keras' steps with our graphs in half precision.

No layer's policy changes and the optimizer stays the user's, so files, exports, direct calls and
the user's own code never see it. A float16 step that overflows is taken back and run again: with a
lower loss scale, or else in float32.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import keras

from keras_fastnorm.backends import BACKEND
from keras_fastnorm.compat import keras_api, step_api, trainer_api
from keras_fastnorm.compat.step_api import State
from keras_fastnorm.graph import autocast
from keras_fastnorm.patching import held_optimizers, transaction, undo_log
from keras_fastnorm.patching.transaction import Transaction

_KEY = "half precision"
_CURE = 'Normalize the inputs and the targets, or pass precision="mixed_bfloat16" or None.'
# An overflow costs only a repeated step, so the scale can move in large steps and often.
_FIRST_SCALE, _MOST_SCALE, _FALL, _STEPS_TO_DOUBLE = 2.0**15, 2.0**24, 8.0, 500
_MOST_TRIES = 20


@dataclass
class HalfPrecision:
    policy: str
    only_training: bool
    scale: float = _FIRST_SCALE
    steps_at_scale: int = 0
    given_up: str = ""  # why the model runs in its own precision again

    @property
    def dtype(self) -> str:
        return self.policy.removeprefix("mixed_")


def state_of(model: keras.Layer) -> HalfPrecision | None:
    return undo_log.memory(model)[_KEY] if undo_log.is_changed(model, _KEY) else None


def install(model: keras.Model, policy: str, only_training: bool) -> bool:
    """Sets the precision of the step functions made from now on. Returns whether it changed."""
    state = state_of(model)
    if state and (state.policy, state.only_training, state.given_up) == (policy, only_training, ""):
        return False
    state = undo_log.memory(model)[_KEY] = HalfPrecision(policy, only_training)
    if any(map(held_optimizers.is_scaled, held_optimizers.by_name(model).values())):
        state.scale = 1.0
    undo_log.note_change(model, _KEY, lambda: None)
    for kind in ("train", "test", "predict"):
        undo_log.patch(model, f"make_{kind}_function", functools.partial(_make, model, kind))
    return True


def unsupported(model: keras.Model, policy: str) -> str:
    """Why the model can't run in `policy`, as a clause to follow "since"; or ""."""
    if policy == "mixed_float16" and not keras_api.is_stock(type(model).make_train_function):
        return (
            "a step of the model's own `make_train_function` can't be run again after an overflow"
        )
    return ""


def _make(model: keras.Model, kind: str, *args: Any, **kwargs: Any) -> Any:
    name, state = f"{kind}_function", state_of(model)
    make = undo_log.stock(model, f"make_{name}")
    assert state is not None
    is_own = not keras_api.is_stock(getattr(type(model), f"make_{name}"))
    is_shared = is_own or BACKEND.devices.spans_processes(model)
    if kind != "train" and (state.only_training or (is_shared and state.dtype == "float16")):
        return make(*args, **kwargs)
    if getattr(model, name) is None or any((*args, *kwargs.values())):  # any argument is `force`
        setattr(model, name, _Step(model, kind, state, make, can_repeat=not is_own))
    return getattr(model, name)


class _Step:
    """Stands in for `train_function`, `test_function` or `predict_function`."""

    def __init__(
        self, model: keras.Model, kind: str, state: HalfPrecision, make: Any, can_repeat: bool
    ) -> None:
        self._model, self._kind, self._state = model, kind, state
        self._make, self._can_repeat = step_api.maker(model, make), can_repeat
        self._functions: dict[bool, tuple[Callable[..., Any], Callable[..., Any]]] = {}
        self._transaction: Transaction | None = None
        self._has_run = self._has_cast = False
        self._ahead = step_api.ReadAhead()
        # A trace goes on training what was trainable when it was made, and so must the next one.
        self._as_first_traced: Callable[[], Any] | None = None
        optimizers = held_optimizers.by_name(model).values()
        has_scaler = any(isinstance(x, keras.optimizers.LossScaleOptimizer) for x in optimizers)
        self._scale = None
        if kind == "train" and state.dtype == "float16" and not has_scaler:
            with trainer_api.strategy_scope(model):
                self._scale = keras.Variable(1.0, dtype="float32", trainable=False, autocast=False)
        self._assigned = 1.0

    def __call__(self, *arguments: Any) -> Any:
        *state, batches = arguments
        batches, is_half = self._ahead.resumed(batches), not self._state.given_up
        if is_half and self._can_repeat and (self._state.dtype == "float16" or not self._has_run):
            result, after = self._guarded(state, step_api.Repeatable(batches))
        else:
            result, after = self._run(is_half, state, batches)
        return (result, *after) if after else result

    def _guarded(self, state: State, batches: step_api.Repeatable) -> tuple[Any, State]:
        half, overflows = self._state, self._state.dtype == "float16"
        if self._transaction is None:
            # A step that creates variables can't be rolled back, so it runs in float32.
            if overflows and not self._functions and not self._build(batches):
                return self._run(False, state, batches())
            self._transaction = Transaction(self._model, self._kind)
        pending, is_first = self._transaction, not self._has_run
        try:
            for _ in range(_MOST_TRIES):
                pending.begin(state)
                try:
                    result, after = self._run(True, state, batches())
                except Exception as error:
                    if not is_first or BACKEND.devices.is_exhaustion(error):
                        raise
                    return self._after_error(error, pending.roll_back(state), batches)
                if not overflows:
                    return result, after
                self._ahead.read()  # while the device works, and before we wait for it
                if self._is_in_range(result) and not pending.has_overflowed(after):
                    self._note_success()
                    return result, after
                # Even a loss that isn't finite may come from an earlier batch's gradients.
                state = pending.roll_back(after, keeps_scales=True)
                if self._kind != "train":
                    break
                half.scale, half.steps_at_scale = half.scale / _FALL, 0
            return self._after_overflow(state, batches)
        finally:
            pending.end()
            self._transaction = None if is_first else pending  # a first step adds variables

    def _build(self, batches: step_api.Repeatable) -> bool:
        model = self._model

        def is_built() -> bool:
            optimizers = held_optimizers.at_any_depth(model) if self._kind == "train" else ()
            return all(each.built for each in (model, *optimizers))

        if self._kind != "predict" and trainer_api.has_stock_step(model):
            step_api.build(model, batches.first)
        return is_built()

    def _is_in_range(self, result: Any) -> bool:
        if self._kind == "predict":
            return transaction.is_finite(result)
        loss = result.get("loss") if isinstance(result, dict) else None
        return BACKEND.devices.spans_processes(self._model) or transaction.is_finite(loss)

    def _note_success(self) -> None:
        half = self._state
        half.steps_at_scale += self._scale is not None
        if half.steps_at_scale == _STEPS_TO_DOUBLE:
            half.scale, half.steps_at_scale = min(2 * half.scale, _MOST_SCALE), 0

    def _after_overflow(self, state: State, batches: step_api.Repeatable) -> tuple[Any, State]:
        result, after = self._run(False, state, batches())
        if self._is_in_range(result):
            self._give_up("values overflowed float16, whose largest is 65504", _CURE)
        else:
            self._state.given_up = "a step's results were not finite, even in float32"
        return result, after

    def _after_error(
        self, error: Exception, state: State, batches: step_api.Repeatable
    ) -> tuple[Any, State]:
        """Retries without half precision, as a device may lack an op. A user's error recurs."""
        outcome = self._run(False, state, batches())
        self._give_up(f"a step failed in {self._state.policy} ({type(error).__name__})")
        return outcome

    def _give_up(self, why: str, advice: str = "") -> None:
        self._state.given_up = why
        message = f"keras_fastnorm: the model goes on in its own precision, since {why}. {advice}"
        warnings.warn(message.strip(), stacklevel=5)

    def _run(self, is_half: bool, state: State, batches: Any) -> tuple[Any, State]:
        model, name, scale = self._model, f"{self._kind}_step", self._scale if is_half else None
        with contextlib.ExitStack() as stack:
            if is_half not in self._functions:
                stack.enter_context(self._trainable_as_first_traced())
                self._functions[is_half] = self._made(is_half, scale)
            step, function = self._functions[is_half]
            if scale is not None and self._assigned != self._state.scale:
                self._assigned = self._state.scale
                scale.assign(self._assigned)
            stack.enter_context(undo_log.replaced(model, name, step))
            outcome = step_api.run_step(function, state, batches, scale)
        if is_half and not self._has_run:
            self._has_run = True
            if not self._has_cast and self._state.dtype != "float32" and self._kind == "train":
                self._give_up("it has no convolution or dense layer between its first and its last")
        return outcome

    def _made(self, is_half: bool, scale: Any) -> tuple[Callable[..., Any], Callable[..., Any]]:
        """The model's step in a precision, and Keras' function around that."""
        model, name = self._model, f"{self._kind}_function"
        is_pinned = _pinned_layers(model)

        @contextlib.contextmanager
        def around(scale: Any) -> Iterator[None]:
            settings = autocast.Autocast(self._state.dtype, scale, is_pinned)
            with autocast.scope(settings if is_half else None):
                yield
            self._has_cast |= settings.has_cast

        step = step_api.wrapped_step(getattr(model, f"{self._kind}_step"), around, scale)
        setattr(model, name, None)
        try:
            with undo_log.replaced(model, f"{self._kind}_step", step):
                self._make(scale is not None)
            return step, getattr(model, name)
        finally:
            setattr(model, name, self)

    def _trainable_as_first_traced(self) -> Any:
        if not BACKEND.keeps_traces or self._model.run_eagerly:
            return contextlib.nullcontext()
        if self._as_first_traced is None:
            self._as_first_traced = keras_api.trainable_as_now(self._model)
        return self._as_first_traced()


def _pinned_layers(model: keras.Model) -> Callable[[Any], bool]:
    """A predicate: whether a user gave a layer a dtype. Other layers share a default policy."""
    holders = (x for x in keras_api.all_layers(model) if isinstance(x, _HOLDERS))
    defaults = [keras.config.dtype_policy(), *(x.dtype_policy for x in holders)]

    def is_pinned(callee: Any) -> bool:
        if not isinstance(callee, keras.Layer) or keras_api.came_from_config(callee):
            return False
        return not any([callee.dtype_policy is policy for policy in defaults])

    return is_pinned


_HOLDERS = (keras.Model, keras.layers.InputLayer)
