"""`convert` and `revert`."""

import enum
import functools
from typing import Any, NamedTuple, TypeVar

import keras

from keras_fastnorm import notices
from keras_fastnorm.compat import graph_api, keras_api, loss_api, recurrent_api
from keras_fastnorm.graph import entry_points, losses, reading, subclassed
from keras_fastnorm.graph.recorder import NO_KERNELS
from keras_fastnorm.ops.kernels import forced
from keras_fastnorm.patching import held_optimizers, probe, shortcuts, traces, trust, undo_log

M = TypeVar("M", bound=keras.Layer)


class Depth(enum.IntEnum):
    """How much of this release of Keras we replace."""

    NOTHING = enum.auto()
    LAYERS = enum.auto()
    GRAPHS = enum.auto()


def convert(model: M) -> M:
    """Makes norms, convolutions, attention and recurrent layers run fused, with those around them.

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
    forced()
    if _convert_all(model, trusted().depth):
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
    owners += held_optimizers.at_any_depth(model)
    return list({id(owner): owner for owner in owners if owner is not None}.values())


def check_model(model: object) -> None:
    if not isinstance(model, keras.Layer):
        raise TypeError(f"Expected a Keras 3 model or layer. Received: {model!r}")


class Trust(NamedTuple):
    depth: Depth
    reason: str = ""  # why the depth is less than GRAPHS


def trusted() -> Trust:
    if keras.config.is_nnx_enabled():
        # A patch is bound to its layer, so in a copy it would read the original's variables.
        reason = "NNX runs copies of the layers, which our changes can't follow"
        notices.warn_once(f"keras_fastnorm leaves the layers as stock, since {reason}.")
        return Trust(Depth.NOTHING, reason)

    def agrees(depth: Depth) -> bool:
        def run(ours: bool) -> list[object]:
            return probe.run(lambda model: ours and _convert_all(model, depth))

        return trust.agrees(depth, run)

    if agrees(Depth.GRAPHS):
        return Trust(Depth.GRAPHS)
    if agrees(Depth.LAYERS):
        return Trust(Depth.LAYERS, trust.difference("how it runs a graph"))
    return Trust(Depth.NOTHING, trust.difference("its layers' results"))


def unseen_reason(layer: keras.Layer, cls: type) -> str:
    """Why a layer of stock class `cls` must stay stock under this Keras release; or ""."""
    depth, reason = trusted()
    return reason if depth is Depth.NOTHING else _unseen_option(layer, cls)


def _unseen_option(layer: keras.Layer, cls: type) -> str:
    option = keras_api.unknown_option(layer, cls) if trust.is_unseen() else ""
    return trust.difference(f"the option `{option}`") if option else ""


def _convert_all(model: keras.Layer, depth: Depth, kernels: bool = True) -> bool:
    """Returns whether anything changed. Without `kernels`, graphs are captured but not fused."""
    changed = False
    for layer in keras_api.all_layers(model) if depth is not Depth.NOTHING else ():
        patched: list[Any] = []
        if type(layer) in reading.WITH_KERNELS and not _unseen_option(layer, type(layer)):
            patched = [(layer, "call", entry_points.layer_call)]
        elif type(layer) in recurrent_api.CELLS and not _unseen_option(layer, type(layer)):
            patched = [(layer, recurrent_api.LOOP, entry_points.recurrent_loop)]
        elif depth is Depth.GRAPHS:
            patched = _containers_methods(layer, kernels)
        for owner, name, method in patched:
            is_new = undo_log.patch(owner, name, functools.partial(method, owner))
            if is_new and not kernels:
                undo_log.note_change(owner, NO_KERNELS, lambda: None)
            changed |= is_new or (kernels and undo_log.forget_change(owner, NO_KERNELS))
        if isinstance(layer, keras.Model) and depth is Depth.GRAPHS:
            changed |= kernels and _patch_steps(layer)
            changed |= shortcuts.install(layer)
    return changed


def _patch_steps(model: keras.Model) -> bool:
    names = [name for name in loss_api.STEPS if keras_api.is_inherited(model, name)]
    if not names or not losses.may_have_a_large_head(model):
        return False
    return any([undo_log.patch(model, n, functools.partial(losses.step, model, n)) for n in names])


def _containers_methods(layer: keras.Layer, kernels: bool) -> list[Any]:
    again = functools.partial(_convert_all, layer, Depth.GRAPHS, kernels)
    if isinstance(layer, keras.Sequential):  # it makes a new graph whenever a layer is added
        undo_log.before_each_call(layer, "convert", lambda: _has_a_new_graph(layer) and again())
    elif not layer.built and not type(layer).__module__.startswith("keras."):
        undo_log.when_built(layer, "convert", again)  # `build` makes layers
    graph = graph_api.inner_graph(layer)
    methods: list[Any] = [] if graph is None else [(graph, graph_api.RUN, entry_points.run_graph)]
    if keras_api.children(layer) and not subclassed.why_not_captured(layer):
        methods.append((layer, "call", entry_points.users_call))
    return methods


def _has_a_new_graph(model: keras.Sequential) -> bool:
    graph = graph_api.inner_graph(model)
    return graph is not None and not undo_log.is_changed(graph, graph_api.RUN)


def capture_only(model: keras.Layer) -> bool:
    """Captures graphs without fusing them, for half precision. Returns whether that is new."""
    return _convert_all(model, trusted().depth, kernels=False)
