"""Keras' walks through a model's layers, in the same order but a fraction of the calls."""

from typing import Any

import keras

# Lists a layer's layers: (include_self, recursive).
FLATTEN = "_flatten_layers"
CLEAR_LOSSES = "_clear_losses"
# These methods of a model list its weights, its metrics or its losses.
LISTING = (
    *("train_step", "_get_regularization_losses", "compute_loss"),
    *("reset_metrics", "_flatten_metrics_in_order"),
)


def flatten(layer: keras.Layer, include_self: bool = True, recursive: bool = True) -> list[Any]:
    """Lists sublayers in Keras' order: a layer's children forward, and deeper ones backward."""
    found: dict[int, keras.Layer] = {}

    def visit(layers: Any) -> None:
        for key, child in zip(map(id, layers), layers, strict=True):
            if key not in found:
                found[key] = child
                if recursive and child._layers:
                    visit(child._layers[::-1])

    visit(layer._layers)
    return [layer, *found.values()] if include_self else list(found.values())


def with_metrics(layers: list[Any]) -> list[Any]:
    """The layers that may have metrics."""
    stock = keras.Layer.metrics
    return [x for x in layers if x._metrics or x._layers or type(x).metrics is not stock]


def with_losses(layers: list[Any]) -> list[Any]:
    """The layers that may have added losses."""
    stock = keras.Layer._get_own_losses
    return [x for x in layers if x._losses or x._loss_ids or type(x)._get_own_losses is not stock]


def clear_losses(layer: keras.Layer) -> None:
    stock, layers = keras.Layer._clear_losses, flatten(layer)
    if with_losses(layers) or [x for x in layers if type(x)._clear_losses is not stock]:
        stock(layer)


def trainable_weights(layer: keras.Layer) -> list[keras.Variable]:
    if type(layer).trainable_weights is not keras.Layer.trainable_weights or not layer.trainable:
        return list(layer.trainable_weights)
    weights = _weights([layer])
    return [w for w in dict(zip(map(id, weights), weights, strict=True)).values() if w._trainable]


def _weights(layers: list[keras.Layer]) -> list[keras.Variable]:
    """The layers' weights at any depth. A shared weight is listed more than once."""
    found: list[keras.Variable] = []
    for layer in layers:
        if type(layer).weights is not keras.Layer.weights:
            found += layer.weights
        else:
            found += [*layer._trainable_variables, *layer._non_trainable_variables]
            found += _weights(layer._layers) if layer._layers else []
    return found


def has_parameters(layer: keras.Layer) -> bool:
    """Whether Keras has registered the layer's variables with PyTorch yet."""
    return hasattr(layer, "_torch_params")
