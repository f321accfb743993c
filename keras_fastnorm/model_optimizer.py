"""Changes to a compiled model's optimizer, and the way back from them."""

import contextlib
import inspect
import weakref

import keras
from keras.optimizers import LossScaleOptimizer

from keras_fastnorm import optimizers, patches
from keras_fastnorm.compat import keras_api, optimizer_api

_added_scalers: weakref.WeakSet[LossScaleOptimizer] = weakref.WeakSet()
_fused_here: weakref.WeakSet[keras.Optimizer] = weakref.WeakSet()


def optimizer_of(model: keras.Model) -> keras.Optimizer | None:
    optimizer = getattr(model, "optimizer", None)
    return optimizer if isinstance(optimizer, keras.Optimizer) else None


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


def add_loss_scaling(model: keras.Model) -> None:
    """Wraps the optimizer, which keeps its state."""
    inner = model.optimizer
    strategy = getattr(model, "distribute_strategy", None)
    with contextlib.nullcontext() if strategy is None else strategy.scope():
        scaler = LossScaleOptimizer(inner, name="loss_scale_optimizer")
        if inner.built:
            # The scaler builds its inner optimizer, which a subclass may not expect twice.
            with patches.replaced(inner, "build", lambda variables: None):
                scaler.build(optimizer_api.built_variables(inner))
        elif model.built:
            scaler.build(model.trainable_variables)
    _added_scalers.add(scaler)
    keras_api.set_compiled_optimizer(model, scaler)


def fuse(model: keras.Model) -> bool:
    """Returns whether anything changed."""
    fresh = [part for part in _parts(model.optimizer) if not optimizers.is_fused(part)]
    optimizers.FusedOptimizer(model.optimizer)
    _fused_here.update(fresh)
    return bool(fresh)


def restore(model: keras.Layer) -> bool:
    """Undoes `fuse` and `add_loss_scaling`, but not what the user did. True if there was any."""
    optimizer = optimizer_of(model)
    if optimizer is None:
        return False
    parts = _parts(optimizer)
    # A scaler gets its hooks from a fused inner optimizer too.
    ours = parts if parts[-1] in _fused_here else [part for part in parts if part in _fused_here]
    for part in ours:
        _fused_here.discard(part)
        optimizers.unfuse(part)
    if optimizer in _added_scalers:
        keras_api.set_compiled_optimizer(model, optimizer.inner_optimizer)
    return bool(ours) or optimizer in _added_scalers


def _parts(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    scaled = isinstance(optimizer, LossScaleOptimizer)
    return [optimizer, *_parts(optimizer.inner_optimizer)] if scaled else [optimizer]
