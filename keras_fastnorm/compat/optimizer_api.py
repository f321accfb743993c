"""Private names of Keras' optimizers, checked on 3.12 to 3.16.

Keras' step is: unscale, accumulate, clip, decay, all-reduce, update, average, constrain. We
replace methods on one instance, never on a class, so that it still saves as the stock class.
"""

import inspect
import sys
from collections.abc import Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import keras
from keras.optimizers import LossScaleOptimizer

# Accumulates, clips, decays, updates and averages: (gradients, variables).
WHOLE_STEP = "_backend_apply_gradients"
# All-reduces and updates: (gradients, variables, learning_rate).
UPDATE = "_backend_update_step"
# A loss scaler unscales, steps and grows its scale: (gradients, variables).
FINITE_STEP = "_stateful_handle_finite_grads"

# A class that overrides one of these has an update of its own.
UPDATE_METHODS = (
    *("update_step", "assign", "assign_add", "assign_sub", UPDATE),
    *("_distributed_tf_update_step", "_all_reduce_sum_gradients", "_parallel_update_step"),
)
# And one that overrides these has its own passes around the update.
PASS_METHODS = (
    *(WHOLE_STEP, "_clip_gradients", "_clip_by_norm", "_apply_weight_decay"),
    *("_backend_increment_gradient_accumulators", "_backend_reset_gradient_accumulators"),
    *("_update_model_variables_moving_average", "_overwrite_model_variables_with_average_value"),
)

_SLOTS = {
    "sgd_momentum": "momentums",
    "momentum": "_momentums",
    "velocity": "_velocities",
    "velocity_hat": "_velocity_hats",
    "average_gradient": "_average_gradients",
    "accumulator": "_accumulators",
    "gradient_accumulator": "_accumulated_gradients",
    "average": "_model_variables_moving_average",
}


def optimizer_of(model: keras.Layer) -> keras.Optimizer | None:
    optimizer = getattr(model, "optimizer", None)
    return optimizer if isinstance(optimizer, keras.Optimizer) else None


def held_by(layer: keras.Layer) -> Iterator[tuple[str, keras.Optimizer]]:
    """Its attributes that are optimizers, and those in its lists and dicts."""
    for name, value in vars(layer).items():
        if isinstance(value, keras.Optimizer):
            yield name, value
        # TensorFlow lists all that a layer tracks under such names.
        elif isinstance(value, Mapping | list | tuple) and not name.startswith("_self_"):
            pairs = value.items() if isinstance(value, Mapping) else enumerate(value)
            yield from ((f"{name}[{k!r}]", x) for k, x in pairs if isinstance(x, keras.Optimizer))


def is_composite(optimizer: keras.Optimizer) -> bool:
    """Whether it hands each variable to one of its `optimizers`. Keras 3.12 has no such class."""
    return isinstance(optimizer, getattr(keras.optimizers, "MultiOptimizer", ()))


def family(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    """The optimizer, and all that it wraps at any depth."""
    inner = [optimizer.inner_optimizer] if hasattr(optimizer, "inner_optimizer") else []
    inner = list(optimizer.optimizers) if is_composite(optimizer) else inner
    return [optimizer, *(each for own in inner for each in family(own))]


def arguments(cls: type) -> set[str]:
    """The names of the settings that a class's constructor takes."""
    parameters = inspect.signature(cls).parameters.values()
    return {p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}


def has_foreach_update(optimizer: keras.Optimizer) -> bool:
    """Whether Keras updates all variables at once, as most of its classes do on PyTorch."""
    return hasattr(optimizer, "_parallel_update_step")


def scaler_building(inner: keras.Optimizer) -> keras.Optimizer | None:
    """The loss scaler that is building `inner`, found on the stack: `inner` has no link to it."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == "build":
            caller = frame.f_locals.get("self")
            if isinstance(caller, LossScaleOptimizer) and caller.inner_optimizer is inner:
                return caller
        frame = frame.f_back
    return None


def slots(optimizer: keras.Optimizer, name: str, indices: Sequence[int]) -> list[keras.Variable]:
    state = getattr(optimizer, _SLOTS[name])
    return [state[index] for index in indices]


def state_of(optimizer: keras.Optimizer, variable: Any) -> list[keras.Variable]:
    """The slot variables, such as momentum, that our kernels may update for one variable."""
    lists = (getattr(optimizer, name, None) for name in _SLOTS.values())
    found = (state[indices_of(optimizer, [variable])[0]] for state in lists if state)
    return [slot for slot in found if slot is not None]


def indices_of(optimizer: keras.Optimizer, variables: Sequence[Any]) -> list[int]:
    key = id if keras.backend.backend() == "torch" else optimizer._var_key
    return [optimizer._trainable_variables_indices[k] for k in map(key, variables)]


def built_variables(optimizer: keras.Optimizer) -> list[Any]:
    return list(optimizer._trainable_variables)


def calls(optimizer: keras.Optimizer) -> Any:
    """How often `apply` has run; `iterations` counts only the calls that updated."""
    return optimizer._iterations


def decays(optimizer: keras.Optimizer, variable: Any) -> bool:
    return bool(optimizer._use_weight_decay(variable))


def is_overwritten(optimizer: keras.Optimizer, variable: Any) -> bool:
    """Whether the variable takes its gradient as its value, as float8 scales do."""
    return bool(optimizer._overwrite_variable_with_gradient(variable))


def clip(optimizer: keras.Optimizer, gradients: Sequence[Any]) -> list[Any]:
    return list(optimizer._clip_gradients(list(gradients)))


def decay(optimizer: keras.Optimizer, variables: Sequence[Any]) -> None:
    optimizer._apply_weight_decay(list(variables))


def average_all(optimizer: keras.Optimizer) -> None:
    """Keras' own pass over the moving averages."""
    variables = optimizer._trainable_variables
    optimizer._update_model_variables_moving_average(variables)
    if not optimizer.ema_overwrite_frequency:
        return
    if hasattr(optimizer, "_backend_maybe_overwrite_model_variables"):
        optimizer._backend_maybe_overwrite_model_variables(variables)
        return
    keras.ops.cond(
        (optimizer.iterations + 1) % optimizer.ema_overwrite_frequency == 0,
        lambda: optimizer._overwrite_model_variables_with_average_value(variables),
        lambda: None,
    )
