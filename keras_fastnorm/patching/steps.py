"""Runs Keras' steps in the lent precision, and goes back to float32 where that goes wrong."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_fastnorm import notices
from keras_fastnorm.backends import BACKEND
from keras_fastnorm.compat import keras_api, trainer_api
from keras_fastnorm.compat.trainer_api import State
from keras_fastnorm.patching import loss_scaling, narrowing, precision, undo_log
from keras_fastnorm.patching.precision import Loan

_CURE = 'Normalize the inputs and the targets, or pass precision="mixed_bfloat16" or None.'


def install(loan: Loan) -> bool:
    """Returns whether anything changed. It takes effect when a step is next made."""
    patches = [
        undo_log.patch(loan.model, f"make_{kind}_function", functools.partial(_make, loan, kind))
        for kind in ("train", "test", "predict")
    ]
    return any(patches)


def lacks_scaling(model: keras.Model) -> bool:
    """A model that was compiled in mixed_float16 and has no scaler was meant to have none."""
    optimizer = loss_scaling.users_optimizer(model)
    unscaled = optimizer is not None and not loss_scaling.is_scaled(optimizer)
    return unscaled and precision.own_policy(model).name != "mixed_float16"


def update_scaling(model: keras.Model) -> bool:
    """Returns whether anything changed."""
    wanted = lacks_scaling(model) and "mixed_float16" in precision.in_use(model)
    return loss_scaling.set_scaled(model, wanted and loss_scaling.step_scales_loss(model))


def _make(loan: Loan, kind: str, *args: Any, **kwargs: Any) -> Any:
    model, name = loan.model, f"{kind}_function"
    make = undo_log.stock(model, f"make_{name}")
    if kind != "train" and loan.automatic:
        return make(*args, **kwargs)
    if getattr(model, name) is None or any((*args, *kwargs.values())):  # which is `force`
        setattr(model, name, _Step(loan, name, make))
    return getattr(model, name)


class _Step:
    """Stands in for `train_function`, `test_function` or `predict_function`."""

    def __init__(self, loan: Loan, name: str, make: Callable[[], object]) -> None:
        self._loan, self._model, self._name, self._make = loan, loan.model, name, make
        self._trains = name == "train_function"
        self._has_run = False
        self._logs: Any = None
        self._renew()

    def _renew(self) -> None:
        if self._trains:
            update_scaling(self._model)
        setattr(self._model, self._name, None)
        with loss_scaling.in_force(self._model):
            self._make()
        self._function, self._version = getattr(self._model, self._name), self._loan.version
        setattr(self._model, self._name, self)

    def __call__(self, *arguments: Any) -> Any:
        *state, batches = arguments
        first = not self._has_run
        needed = first or (self._is_guarded() and trainer_api.holding_is_free(self._model))
        # A function of the user's own may need the iterator that it is given.
        if needed and keras_api.is_stock(getattr(type(self._model), f"make_{self._name}")):
            batches = trainer_api.hold(self._model, batches)
        if first:
            self._check_images(batches)
        result, after = (self._try if first else self._run)(state, batches)
        self._has_run = True
        if self._is_guarded():
            result, after = self._guard(result, after, batches)
        return (result, *after) if after else result

    def _is_guarded(self) -> bool:
        """bfloat16 has float32's range."""
        float16 = self._loan.is_active and self._loan.policy.name == "mixed_float16"
        return self._trains and float16 and not self._loan.has_warned

    def _run(self, state: State, batches: Any) -> tuple[Any, State]:
        if self._version != self._loan.version:
            state = trainer_api.edited(self._model, state, self._renew)
        with self._loan.in_force(), loss_scaling.in_force(self._model) as own:
            outcome = trainer_api.run_step(self._function, state, batches, own * self._trains)
        self._version = self._loan.version  # a model with no Input gets its loan in this step
        return outcome

    def _check_images(self, batches: Any) -> None:
        loan = self._loan
        if not loan.trusts_images or (self._model.built and not loan.is_active):
            return
        held = trainer_api.local_part(self._model, batches) if isinstance(batches, list) else []
        if not narrowing.are_images(held) and loan.distrust_images():
            notices.announce(
                "keras_fastnorm: the inputs don't have an image's range, so half precision "
                "starts only after a norm."
            )

    def _try(self, state: State, batches: Any) -> tuple[Any, State]:
        """A user's code, or a device, may lack something in half precision."""
        loan = self._loan
        try:
            return self._run(state, batches)
        except Exception as error:
            repeatable = loan.is_active and isinstance(batches, list)
            if not repeatable or BACKEND.devices.is_exhaustion(error):
                raise
            cause = f"{type(self._model).__name__}.call failed in {loan.policy.name}"
            cause += f" ({type(error).__name__})"
        loan.withdraw(cause)
        try:
            outcome = self._run(state, batches)
        except Exception:
            loan.withdraw("")  # so it was not the precision
            raise
        warnings.warn(
            f"{cause}, so the model runs in its own precision. For half precision, call "
            "keras_fastnorm.setup() before building it.",
            stacklevel=2,
        )
        return outcome

    def _guard(self, logs: Any, state: State, batches: Any) -> tuple[Any, State]:
        """The scaler has skipped a step that overflowed, so the weights are whole."""
        loan = self._loan
        finite = not loan.sees_all or _is_finite(logs)
        if finite and not self._is_skipping(state):
            self._logs = logs
            return logs, state
        sign = "step after step was skipped" if finite else "the loss was not finite"
        cause = f"Values overflowed float16, whose largest is 65504: {sign}."
        loan.has_warned = True
        if not loan.automatic:
            warnings.warn(f"{cause} {_CURE}", stacklevel=2)
            return logs, state
        loan.withdraw(f"{sign} in float16")
        if not finite:
            state = trainer_api.edited(self._model, state, lambda: _clean(self._model))
            held = isinstance(batches, list)
            logs, state = self._run(state, batches) if held else (self._logs or logs, state)
        if finite or _is_finite(logs):  # else it is not finite in any precision
            warnings.warn(f"{cause} Training goes on in float32. {_CURE}", stacklevel=2)
        return logs, state

    def _is_skipping(self, state: State) -> bool:
        """Each skipped step halves the scale, which starts at 2^15."""
        scale = getattr(loss_scaling.stepping_optimizer(self._model), "dynamic_scale", None)
        if scale is None:
            return False
        value = trainer_api.optimizer_value(self._model, state, scale)
        return bool(ops.convert_to_numpy(value) < 1)


def _is_finite(logs: Any) -> bool:
    loss = logs.get("loss") if isinstance(logs, dict) else None
    return loss is None or bool(np.isfinite(ops.convert_to_numpy(loss)).all())


def _clean(model: keras.Model) -> None:
    """Takes out what a step that overflowed has left. Only a norm that we don't run keeps any."""
    model.reset_metrics()
    for layer in keras_api.all_layers(model):
        if isinstance(layer, keras.layers.BatchNormalization) and layer.built:
            for variable, start in ((layer.moving_mean, 0), (layer.moving_variance, 1)):
                variable.assign(np.nan_to_num(variable.numpy(), nan=start, posinf=start, neginf=0))
