"""`convert` and `revert`."""

from typing import TypeVar

import keras

from keras_fastnorm import model_optimizer, norm_call, patches, precision
from keras_fastnorm.compat import graph_api, keras_api
from keras_fastnorm.conversion import convolutions, followers, graphs, norms, pending, tags
from keras_fastnorm.ops import routes

M = TypeVar("M", bound=keras.Layer)


def convert(model: M) -> M:
    """Makes every stock `BatchNormalization` run fused, with the add and activation after it.

    It works in place, and calling it again is harmless. Layers, names and weights stay as they
    are, so the model's files load without this package. A `tf.function` of your own that has
    already traced the model keeps its old trace.

    Args:
        model: A Functional, Sequential or subclassed model, or any layer; built or not.

    Returns:
        The same model.

    Example:
        >>> model = convert(keras.applications.ResNet50())
    """
    check_model(model)
    routes.forced()
    if _convert_all(model):
        _forget_traces(model)
    return model


def revert(model: M) -> M:
    """Undoes `convert`, and all that `FastNormCallback` did to the model. Returns the model.

    Weights and optimizer state stay as training left them.
    """
    check_model(model)
    changed = precision.restore(model) | model_optimizer.restore(model)
    for layer in keras_api.all_layers(model):
        if norms.is_converted(layer):
            norm_call.last_route.pop(layer, None)
            pending.outcomes.pop(layer, None)
        for owner in filter(None, (layer, graph_api.inner_graph(layer))):
            changed |= patches.remove_all(owner)
    if changed:
        _forget_traces(model)
    return model


def check_model(model: object) -> None:
    if not isinstance(model, keras.Layer):
        raise TypeError(f"Expected a Keras 3 model or layer. Received: {model!r}")


def _forget_traces(model: keras.Layer) -> None:
    for layer in keras_api.all_layers(model):
        if isinstance(layer, keras.Model):
            keras_api.forget_traces(layer)


def _convert_all(model: keras.Layer) -> bool:
    """Returns whether anything changed."""
    changed = False
    for layer in keras_api.all_layers(model):
        if isinstance(layer, keras.layers.BatchNormalization):
            if not norms.obstacle(layer) and not norms.is_converted(layer):
                norms.install(layer)
                changed = True
        elif convolutions.applies_to(layer):
            convolutions.install(layer)
            changed = True
        else:
            changed |= _convert_container(layer)
    return changed


def _convert_container(layer: keras.Layer) -> bool:
    changed = _convert_graph(layer)
    if isinstance(layer, keras.Sequential):  # it makes a new graph whenever a layer is added
        patches.before_each_call(layer, "convert", lambda: _convert_if_rebuilt(layer))
    elif not layer.built and not type(layer).__module__.startswith("keras."):
        patches.when_built(layer, "convert", lambda: _convert_all(layer))  # `build` makes layers
    if graph_api.graph_of(layer) is None and not isinstance(layer, keras.Sequential):
        for child in keras_api.children(layer):
            if type(child) in followers.LAYERS and "call" not in vars(child):
                tags.install(child)
                changed = True
    return changed


def _convert_graph(layer: keras.Layer) -> bool:
    graph = graph_api.inner_graph(layer)
    if graph is None or graph_api.RUN in vars(graph):
        return False
    graphs.install(graph)
    return True


def _convert_if_rebuilt(model: keras.Sequential) -> None:
    if _convert_graph(model):
        _convert_all(model)
