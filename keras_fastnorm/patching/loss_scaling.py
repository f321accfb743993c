"""Loss scaling for a model that was compiled without it.

The scaler takes the optimizer's place only during a step. So files hold the user's optimizer alone.
"""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import keras
from keras.optimizers import LossScaleOptimizer

from keras_fastnorm.compat import keras_api, optimizer_api
from keras_fastnorm.patching import optimizer as hooks
from keras_fastnorm.patching import undo_log

_SCALER = "scaler"
_OF_THE_SCALER = (
    *("inner_optimizer", "dynamic_scale", "step_counter"),
    *("initial_scale", "dynamic_growth_steps"),
)
_SCALERS_VARIABLES = 4


class _Face(LossScaleOptimizer):
    """`model.optimizer` between steps: the user's optimizer, on which the scale can be read too."""

    def __init__(self, scaler: LossScaleOptimizer) -> None:
        object.__setattr__(self, _SCALER, scaler)

    def __getattribute__(self, name: str) -> Any:
        return getattr(_owner(self, name), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(_owner(self, name), name, value)

    def __dir__(self) -> list[str]:
        return dir(self.inner_optimizer)


def _owner(face: _Face, name: str) -> keras.Optimizer:
    scaler = _behind(face)
    return scaler if name in _OF_THE_SCALER else scaler.inner_optimizer


def _behind(optimizer: Any) -> Any:
    return object.__getattribute__(optimizer, _SCALER) if type(optimizer) is _Face else optimizer


def stepping_optimizer(model: keras.Layer) -> keras.Optimizer | None:
    """The one that the model's steps use."""
    return _behind(optimizer_api.optimizer_of(model))


def users_optimizer(model: keras.Layer) -> keras.Optimizer | None:
    optimizer = stepping_optimizer(model)
    ours = optimizer is not None and undo_log.is_changed(optimizer, _SCALER)
    return optimizer.inner_optimizer if optimizer and ours else optimizer


def all_optimizers(model: keras.Layer) -> dict[str, keras.Optimizer]:
    """By name: the compiled one, those of a custom `train_step`, and those of models inside."""
    found: dict[int, tuple[str, keras.Optimizer]] = {}
    for layer in keras_api.layers_in_order(model):
        for name, held in optimizer_api.held_by(layer):
            path = name if layer is model else f"{layer.name}.{name}"
            found.setdefault(id(_behind(held)), (path, _behind(held)))
    return dict(found.values())


def optimizers_at_any_depth(model: keras.Layer) -> list[keras.Optimizer]:
    """Also those inside another optimizer."""
    families = map(optimizer_api.family, all_optimizers(model).values())
    return list({id(each): each for family in families for each in family}.values())


def is_scaled(optimizer: keras.Optimizer) -> bool:
    return isinstance(optimizer, LossScaleOptimizer) or optimizer.loss_scale_factor is not None


def step_scales_loss(model: keras.Model) -> bool:
    """Whether `train_step` is seen to call `scale_loss`.

    If it doesn't, a loss scaler would divide gradients that nothing has multiplied.
    """
    for cls in type(model).__mro__:
        step = vars(cls).get("train_step")
        if step is None:
            continue
        if cls.__module__.startswith("keras."):
            return True
        names = getattr(getattr(inspect.unwrap(step), "__code__", None), "co_names", ())
        if "train_step" not in names:  # else it goes on to its base class's
            return "scale_loss" in names
    return False


def set_scaled(model: keras.Model, wanted: bool) -> bool:
    """Adds our scaler or takes it away. Returns whether that was a change."""
    inner = users_optimizer(model)
    if inner is None or wanted == (stepping_optimizer(model) is not inner):
        return False
    if not wanted:
        _show(model, inner)
        return True
    with _scope(model):
        scaler = LossScaleOptimizer(inner, name="loss_scale_optimizer")
    undo_log.note_change(scaler, _SCALER, lambda: _show(model, inner))
    if hooks.is_fused(inner):
        hooks.fuse(scaler, lasting=False)
    # On TensorFlow, a model with no Input gets here in its first step.
    _show(model, scaler if undo_log.memory(model).get("in step") else _Face(scaler))
    return True


@contextlib.contextmanager
def in_force(model: keras.Model) -> Iterator[list[keras.Variable]]:
    """Puts our scaler in place, if there is one, and yields its own variables."""
    scaler, inner = stepping_optimizer(model), users_optimizer(model)
    shown, own = optimizer_api.optimizer_of(model), []
    if scaler is not inner:
        own = _own_variables(model, scaler)
        _show(model, scaler)
    undo_log.memory(model)["in step"] = True
    try:
        yield own
    finally:
        undo_log.memory(model)["in step"] = False
        if (now := stepping_optimizer(model)) is not users_optimizer(model):
            _show(model, shown if now is scaler else _Face(now))


@contextlib.contextmanager
def without_ours(model: keras.Model) -> Iterator[None]:
    """Shows the user's optimizer alone for a while."""
    shown = optimizer_api.optimizer_of(model)
    if type(shown) is not _Face:
        yield
        return
    _show(model, users_optimizer(model))
    try:
        yield
    finally:
        _show(model, shown)


def accept_scaled_files(model: keras.Model) -> None:
    """Lets the optimizer load what was saved from inside a scaler, as format 1 was in float16."""
    optimizer = users_optimizer(model)
    if optimizer is None or isinstance(optimizer, LossScaleOptimizer):
        return

    def load(store: Any) -> None:
        scaler = stepping_optimizer(model)
        scales = getattr(scaler, "inner_optimizer", None) is optimizer
        if scales and model.built and not optimizer.built and len(store.keys()) > 2:
            with _scope(model):
                optimizer.build(model.trainable_variables)
        count = len(optimizer.variables)
        if len(store.keys()) == count + _SCALERS_VARIABLES:
            values = [store[str(index)] for index in range(count + _SCALERS_VARIABLES)]
            # The scaler's own are scalars, and so is the optimizer's first.
            if not any(value.shape for value in values[: _SCALERS_VARIABLES + 1]):
                own = _own_variables(model, scaler) if scales else []
                for variable, value in zip(own, values, strict=False):
                    variable.assign(value)
                store = {str(i): value for i, value in enumerate(values[_SCALERS_VARIABLES:])}
        undo_log.stock(optimizer, "load_own_variables")(store)

    undo_log.patch(optimizer, "load_own_variables", load)


def _own_variables(model: keras.Model, scaler: Any) -> list[keras.Variable]:
    inner = scaler.inner_optimizer
    if inner.built and not scaler.built:
        # The scaler builds its inner optimizer, which a subclass may not expect twice.
        with _scope(model), undo_log.replaced(inner, "build", lambda variables: None):
            scaler.build(optimizer_api.built_variables(inner))
    return list(scaler.variables[: -len(inner.variables)])


def _show(model: keras.Model, optimizer: Any) -> None:
    # Past `__setattr__`, so that `tf.train.Checkpoint` goes on seeing the user's optimizer.
    vars(model)["optimizer"] = optimizer


def _scope(model: keras.Model) -> Any:
    strategy = getattr(model, "distribute_strategy", None)
    return contextlib.nullcontext() if strategy is None else strategy.scope()
