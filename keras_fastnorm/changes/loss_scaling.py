"""Loss scaling for a model that was compiled without it."""

import contextlib
import inspect

import keras
from keras.optimizers import LossScaleOptimizer

from keras_fastnorm.changes import ledger
from keras_fastnorm.compat import keras_api, optimizer_api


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


def add(model: keras.Model) -> None:
    """Wraps the optimizer, which keeps its state."""
    inner = model.optimizer
    strategy = getattr(model, "distribute_strategy", None)
    with contextlib.nullcontext() if strategy is None else strategy.scope():
        scaler = LossScaleOptimizer(inner, name="loss_scale_optimizer")
        if inner.built:
            # The scaler builds its inner optimizer, which a subclass may not expect twice.
            with ledger.replaced(inner, "build", lambda variables: None):
                scaler.build(optimizer_api.built_variables(inner))
        elif model.built:
            scaler.build(model.trainable_variables)
    keras_api.set_compiled_optimizer(model, scaler)
    ledger.note_change(scaler, "added", lambda: keras_api.set_compiled_optimizer(model, inner))
