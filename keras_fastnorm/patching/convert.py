"""`convert` and `revert`."""

import enum
from typing import Any, TypeVar

import keras

from keras_fastnorm.backends import BACKEND
from keras_fastnorm.compat import graph_api, keras_api
from keras_fastnorm.fusion import calls, graphs, roles
from keras_fastnorm.ops import kernels
from keras_fastnorm.patching import loss_scaling, probe, shortcuts, traces, trust, undo_log

M = TypeVar("M", bound=keras.Layer)


class Depth(enum.IntEnum):
    """How much of this release of Keras we replace."""

    NOTHING = enum.auto()
    LAYERS = enum.auto()
    GRAPHS = enum.auto()


def convert(model: M) -> M:
    """Makes stock norms, convolutions and pools run fused, with the layers around them.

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
    kernels.forced()
    if _convert_all(model, trusted_depth()):
        traces.forget(model)
    return model


def revert(model: M) -> M:
    """Undoes `convert`, and all that `FastNormCallback` did to the model. Returns the model.

    Weights and optimizer state stay as training left them.
    """
    check_model(model)
    changed = [undo_log.undo(owner) for owner in owners_in(model)]
    if any(changed):
        traces.forget(model)
    return model


def owners_in(model: keras.Layer) -> list[Any]:
    """The layers, graphs and optimizers that we may change, each once."""
    layers = keras_api.all_layers(model)
    owners = [*layers, *map(graph_api.inner_graph, layers)]
    owners += loss_scaling.optimizers_at_any_depth(model)
    return list({id(owner): owner for owner in owners if owner is not None}.values())


def check_model(model: object) -> None:
    if not isinstance(model, keras.Layer):
        raise TypeError(f"Expected a Keras 3 model or layer. Received: {model!r}")


def trusted_depth() -> Depth:
    def agrees(depth: Depth) -> bool:
        def run(ours: bool) -> list[object]:
            return probe.run(lambda model: ours and _convert_all(model, depth))

        return trust.agrees(depth, run)

    if agrees(Depth.GRAPHS):
        return Depth.GRAPHS
    depth = Depth.LAYERS if agrees(Depth.LAYERS) else Depth.NOTHING
    trust.difference("how it runs a graph" if depth is Depth.LAYERS else "its layers' results")
    return depth


def unseen_obstacle(layer: keras.Layer, cls: type, depth: Depth) -> str:
    """Why a newer Keras' own code must run a layer of its class `cls`."""
    if depth is Depth.NOTHING:
        return trust.difference("its layers' results")
    option = keras_api.unknown_option(layer, cls) if trust.is_unseen() else ""
    return trust.difference(f"the option `{option}`") if option else ""


def _convert_all(model: keras.Layer, depth: Depth) -> bool:
    """Returns whether anything changed."""
    changed = False
    for layer in keras_api.all_layers(model):
        produces = type(layer) in roles.PRODUCERS and bool(BACKEND.producers)
        if produces or type(layer) is keras.layers.BatchNormalization:
            changed |= not unseen_obstacle(layer, type(layer), depth) and calls.install(layer)
        elif depth is Depth.GRAPHS and not isinstance(layer, keras.layers.BatchNormalization):
            changed |= _convert_container(layer)
    return changed


def _convert_container(layer: keras.Layer) -> bool:
    changed = _convert_graph(layer)
    if isinstance(layer, keras.Model):
        changed |= shortcuts.install(layer)
    if isinstance(layer, keras.Sequential):  # it makes a new graph whenever a layer is added
        undo_log.before_each_call(layer, "convert", lambda: _convert_if_rebuilt(layer))
    elif not layer.built and not type(layer).__module__.startswith("keras."):
        # `build` makes layers.
        undo_log.when_built(layer, "convert", lambda: _convert_all(layer, Depth.GRAPHS))
    grows = any(kernel.extend for kernel in BACKEND.norms)
    if grows and graph_api.graph_of(layer) is None and not isinstance(layer, keras.Sequential):
        for child in keras_api.children(layer):
            if type(child) in roles.FOLLOWERS:
                changed |= calls.install(child)
    return changed


def _convert_graph(layer: keras.Layer) -> bool:
    graph = graph_api.inner_graph(layer)
    return graph is not None and graphs.install(graph)


def _convert_if_rebuilt(model: keras.Sequential) -> None:
    if _convert_graph(model):
        _convert_all(model, Depth.GRAPHS)
