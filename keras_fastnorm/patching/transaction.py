"""Takes back a step that overflowed, with all that it did to variables."""

from typing import Any

import keras
import numpy as np
from keras import ops
from keras.optimizers import LossScaleOptimizer

from keras_fastnorm.backends import BACKEND
from keras_fastnorm.compat import keras_api, step_api
from keras_fastnorm.compat.step_api import State
from keras_fastnorm.ops.tensors import dtype_of
from keras_fastnorm.patching import held_optimizers


class Transaction:
    """A snapshot of the variables that a train, test or predict step may change, for rollback."""

    def __init__(self, model: keras.Model, kind: str) -> None:
        snapshots, optimizers = BACKEND.snapshots, held_optimizers.at_any_depth(model)
        variables = step_api.changed_by(model, kind, optimizers)
        # Workers must all decide alike, so none may go by what only it has seen.
        shared = {id(v) for each in optimizers for v in each.variables}
        is_alone = not BACKEND.devices.spans_processes(model)
        scales = {id(x.dynamic_scale) for x in optimizers if _is_dynamic(x)}
        parts = [(part, v) for v in variables for part in snapshots.parts(v)]
        self._parts = [part for part, _ in parts]
        self._scales = [i for i, (_, v) in enumerate(parts) if id(v) in scales]
        self._checked = [
            index
            for index, (_, v) in enumerate(parts)
            if "float" in v.dtype
            and 0 not in v.shape
            and (is_alone or v.trainable or id(v) in shared)
        ]
        self._copy = snapshots.traced(lambda state: snapshots.copy(self._tensors(state)))
        self._finite = snapshots.traced(lambda state: self._are_finite(self._tensors(state)))
        self._saved: list[Any] = []

    def _tensors(self, state: State) -> list[Any]:
        return keras.tree.flatten(state) if state else keras_api.tensors_of(self._parts)

    def _are_finite(self, tensors: list[Any]) -> Any:
        return BACKEND.snapshots.finite([tensors[index] for index in self._checked])

    def begin(self, state: State) -> None:
        self._saved = self._copy(state) if self._parts else []

    def has_overflowed(self, state: State) -> bool:
        """Whether a variable has stopped being finite, or a user's loss scaler has skipped."""
        if not self._checked:
            return False
        finite = ops.convert_to_numpy(self._finite(state))
        if (
            not finite.all()
            and (ops.convert_to_numpy(self._are_finite(self._saved)) > finite).any()
        ):
            return True
        now = self._tensors(state) if self._scales else []
        return any(bool(now[index] < self._saved[index]) for index in self._scales)

    def roll_back(self, state: State, keeps_scales: bool = False) -> State:
        """Restores the snapshot. With `keeps_scales`, a user's loss scale stays lowered."""
        saved = list(self._saved)
        for index in self._scales if keeps_scales else ():
            saved[index] = ops.copy(self._tensors(state)[index])
        if state:
            return tuple(keras.tree.pack_sequence_as(state, saved))
        for part, value in zip(self._parts, saved, strict=True):
            part.assign(value)
        return state

    def end(self) -> None:
        self._saved = []


def is_finite(results: Any) -> bool:
    floats = [y for y in keras.tree.flatten(results) if "float" in _dtype(y)]
    return all(np.isfinite(ops.convert_to_numpy(y)).all() for y in floats)


def _dtype(result: Any) -> str:
    return dtype_of(result) if hasattr(result, "dtype") else type(result).__name__


def _is_dynamic(optimizer: keras.Optimizer) -> bool:
    return isinstance(optimizer, LossScaleOptimizer) and optimizer.built
