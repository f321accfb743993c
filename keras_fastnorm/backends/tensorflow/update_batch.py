"""Sorts a step's variables into those that a fused update can take, and the rest."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras
import tensorflow as tf

from keras_fastnorm.backends.tensorflow import compat, context
from keras_fastnorm.compat import optimizer_api
from keras_fastnorm.ops import update, update_rules
from keras_fastnorm.ops.kernels import Context
from keras_fastnorm.ops.tensors import is_dense
from keras_fastnorm.ops.update import Step
from keras_fastnorm.patching import undo_log

# Under these, each replica may write to its own copy of a variable.
_MIRRORING = (
    tf.distribute.MirroredStrategy,
    tf.distribute.MultiWorkerMirroredStrategy,
    tf.distribute.OneDeviceStrategy,
)
_LEFT = "sparse, not float32, or on another device than their state or the first variable"


@dataclass
class Batch:
    optimizer: keras.Optimizer
    gradients: list[Any] = field(default_factory=list)
    variables: list[Any] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.variables)

    def handles(self) -> list[tf.Tensor]:
        return [_handle(variable) for variable in self.variables]

    def slot_handles(self, names: Sequence[str]) -> list[list[tf.Tensor]]:
        """For each kind of state, this replica's handles in the order of the variables."""
        indices = optimizer_api.indices_of(self.optimizer, self.variables)
        return [
            [_handle(slot) for slot in optimizer_api.slots(self.optimizer, name, indices)]
            for name in names
        ]


def backing(variable: Any) -> Any:
    return variable.value if isinstance(variable, keras.Variable) else variable


def _handle(variable: Any) -> tf.Tensor:
    return backing(variable).handle


def fusable(optimizer: keras.Optimizer, variables: Sequence[Any]) -> list[bool]:
    """For each variable, whether the one fused op can write it: float32, on the first's device."""
    places = [_place(optimizer, variable) for variable in variables]
    home = getattr(compat.local_variable(backing(variables[0])), "device", None) if places else None
    return [place is not None and place == home for place in places]


def _place(optimizer: keras.Optimizer, variable: Any) -> str | None:
    """The device that has a plain float32 variable and all its state, if one does."""
    local = compat.local_variable(backing(variable))
    if local is None or local.dtype != tf.float32:
        return None
    known = undo_log.memory(optimizer).setdefault("places", {})
    if id(local) not in known:
        state = optimizer_api.state_of(optimizer, variable)
        devices = {getattr(compat.local_variable(slot.value), "device", None) for slot in state}
        known[id(local)] = local.device if devices <= {local.device} else None
    place: str | None = known[id(local)]
    return place


def takes_slices(optimizer: keras.Optimizer) -> bool:
    """Whether the native kernel takes sparse gradients. Keras' own SGD and Adagrad do less work."""
    return context.replicas() == 1 and update_rules.rule_of(optimizer).kernel not in (
        "sgd",
        "adagrad",
    )


def unsupported(step: Step, _: Context, natively: bool = False) -> str:
    """Why none of a step can be fused, or an empty string."""
    if reason := update.own_update(step):
        return reason
    if tf.distribute.has_strategy():
        strategy = tf.distribute.get_strategy()
        if not isinstance(strategy, _MIRRORING):
            return type(strategy).__name__
        if step.variables and tf.distribute.in_cross_replica_context():
            return "called outside `strategy.run`"
    accumulates = step.optimizer.gradient_accumulation_steps  # which makes gradients dense
    any_gradient = accumulates or (natively and takes_slices(step.optimizer))
    pairs = zip(step.gradients, fusable(step.optimizer, step.variables), strict=True)
    some = any((any_gradient or is_dense(g)) and fits for g, fits in pairs)
    return "" if some or not step.variables else f"all its variables are {_LEFT}"


def share(step: Step, fused_update: Callable[[Batch, Any], object], slices: bool = False) -> str:
    """Updates the fusable variables with `fused_update`, and the rest with Keras' own code."""
    fused, rest = split(step.optimizer, step.gradients, step.variables, slices)
    if fused:
        fused_update(fused, step.rate)
    return leave(rest, step.rate)


def leave(rest: Batch, rate: Any) -> str:
    """Has Keras update these, and gives a note that says so."""
    if not rest:
        return ""
    update.reference(Step(rest.optimizer, rest.gradients, rest.variables, rate))
    return f"Keras updates {len(rest.variables)} of the variables ({_LEFT})"


def split(
    optimizer: keras.Optimizer, gradients: Sequence[Any], variables: Sequence[Any], slices: bool
) -> tuple[Batch, Batch]:
    """Splits variables into the fusable ones and the rest. `slices` allows sparse gradients."""
    fused, rest = Batch(optimizer), Batch(optimizer)
    seen: set[int] = set()
    verdicts = fusable(optimizer, variables)
    for gradient, variable, fits in zip(gradients, variables, verdicts, strict=True):
        # A variable that is listed twice takes two steps, one after the other.
        if not fits or id(backing(variable)) in seen:
            batch = rest
        elif not is_dense(gradient):
            sliced = isinstance(gradient, tf.IndexedSlices) and gradient.dtype == tf.float32
            batch = fused if slices and sliced else rest
        else:
            gradient = float32(gradient)
            # Keras lets a gradient broadcast.
            batch = fused if gradient.shape.is_compatible_with(variable.shape) else rest
        seen.add(id(backing(variable)))
        batch.gradients.append(gradient)
        batch.variables.append(variable)
    return fused, rest


def float32(value: Any) -> tf.Tensor:
    if not isinstance(value, tf.Tensor):
        value = tf.convert_to_tensor(value, dtype_hint=tf.float32)
    return value if value.dtype == tf.float32 else tf.cast(value, tf.float32)
