"""Supports files of our old format 1, which hold the callback's float16 policies and scaler."""

from typing import Any

import keras
from keras.optimizers import LossScaleOptimizer

from keras_fastnorm.compat import keras_api, optimizer_api, trainer_api
from keras_fastnorm.patching import half_precision, held_optimizers, undo_log

_SCALERS_VARIABLES = 4  # the last of them is the scale


def restore_loss_scaling(model: keras.Model) -> bool:
    """Adds the loss scaler that `compile` omits, seeing a float32 model. Returns whether it did."""
    optimizer, layers = optimizer_api.optimizer_of(model), keras_api.all_layers(model)
    loaded = {x.dtype_policy.name for x in layers if keras_api.came_from_config(x)}
    if optimizer is None or held_optimizers.is_scaled(optimizer) or "mixed_float16" not in loaded:
        return False
    if model.dtype_policy.name != "float32" or not trainer_api.has_stock_step(model):
        return False
    with trainer_api.strategy_scope(model):
        model.optimizer = LossScaleOptimizer(optimizer, name="loss_scale_optimizer")
        if optimizer.built:  # JAX's trainer builds it before any callback is called
            model.optimizer.build(optimizer_api.built_variables(optimizer))
    return True


def accept_scaled_weights(model: keras.Model) -> None:
    """Lets a plain optimizer load state that was saved from a `LossScaleOptimizer` around it."""
    optimizer = optimizer_api.optimizer_of(model)
    if optimizer is None or isinstance(optimizer, LossScaleOptimizer):
        return

    def load(store: Any) -> None:
        values = [store[str(index)] for index in range(len(store.keys()))]
        own, others = values[:_SCALERS_VARIABLES], values[_SCALERS_VARIABLES:]
        # A scaler's variables are scalars, and so are an optimizer's first two.
        is_scaled = len(others) >= 2 and not any(value.shape for value in (*own, *others[:2]))
        if is_scaled and model.built and not optimizer.built and len(others) > 2:
            with trainer_api.strategy_scope(model):
                optimizer.build(model.trainable_variables)
        if is_scaled and len(others) == len(optimizer.variables):
            store = {str(index): value for index, value in enumerate(others)}
            if state := half_precision.state_of(model):
                state.scale = float(own[-1][()])
        undo_log.stock(optimizer, "load_own_variables")(store)

    undo_log.patch(optimizer, "load_own_variables", load)
