"""Keras' walks through a model's layers, in the same order but a fraction of the calls."""

from typing import Any

import keras

# Lists a layer's layers: (include_self, recursive).
FLATTEN = "_flatten_layers"
REGULARIZATION = "_get_regularization_losses"


def flatten(layer: keras.Layer, include_self: bool = True, recursive: bool = True) -> list[Any]:
    """Keras takes a layer's children in order, and theirs backward."""
    found: dict[int, keras.Layer] = {}

    def visit(layers: Any) -> None:
        for key, child in zip(map(id, layers), layers, strict=True):
            if key not in found:
                found[key] = child
                if recursive and child._layers:
                    visit(child._layers[::-1])

    visit(layer._layers)
    return [layer, *found.values()] if include_self else list(found.values())


def trainable_weights(layer: keras.Layer) -> list[keras.Variable]:
    if type(layer).trainable_weights is not keras.Layer.trainable_weights or not layer.trainable:
        return list(layer.trainable_weights)
    weights = _weights([layer])
    return [w for w in dict(zip(map(id, weights), weights, strict=True)).values() if w._trainable]


def _weights(layers: list[keras.Layer]) -> list[keras.Variable]:
    """With repeats."""
    found: list[keras.Variable] = []
    for layer in layers:
        if type(layer).weights is not keras.Layer.weights:
            found += layer.weights
        else:
            found += [*layer._trainable_variables, *layer._non_trainable_variables]
            found += _weights(layer._layers) if layer._layers else []
    return found


def has_parameters(layer: keras.Layer) -> bool:
    """Whether its variables have been shown to PyTorch, which Keras may put off."""
    return hasattr(layer, "_torch_params")
