"""The optimizers that a model holds."""

import keras

from keras_fastnorm.compat import keras_api, optimizer_api


def by_name(model: keras.Layer) -> dict[str, keras.Optimizer]:
    """The compiled optimizer, those of a custom `train_step`, and those of nested models."""
    found: dict[int, tuple[str, keras.Optimizer]] = {}
    for layer in keras_api.layers_in_order(model):
        for name, held in optimizer_api.held_by(layer):
            found.setdefault(id(held), (name if layer is model else f"{layer.name}.{name}", held))
    return dict(found.values())


def at_any_depth(model: keras.Layer) -> list[keras.Optimizer]:
    """The optimizers of `by_name`, and those that they wrap."""
    families = map(optimizer_api.family, by_name(model).values())
    return list({id(each): each for family in families for each in family}.values())


def is_scaled(optimizer: keras.Optimizer) -> bool:
    is_scaler = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    return is_scaler or optimizer.loss_scale_factor is not None
