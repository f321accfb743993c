"""Compiles the programs of a model's next training step, on symbolic inputs, and runs nothing."""

import contextlib
from typing import Any

import keras

from keras_fastnorm.backends import BACKEND
from keras_fastnorm.compat import graph_api, keras_api, recurrent_api
from keras_fastnorm.graph import choices, reading, recurrent
from keras_fastnorm.graph.capture import Capture
from keras_fastnorm.graph.choices import Choice
from keras_fastnorm.graph.recorder import NotDry
from keras_fastnorm.ops.kernels import Context, Route
from keras_fastnorm.patching import undo_log


def training_context(compiled: bool) -> Context:
    here = BACKEND.context([None], True)
    compiler = f"compiled by {BACKEND.compiler}" if compiled else here.compiled
    return here._replace(compiled=compiler, differentiated=True)


def choices_under(layer: keras.Layer, context: Context) -> dict[int, Choice]:
    """How each layer that a call of `layer` reaches would run, by the layer's id."""
    graph = graph_api.graph_of(layer)
    if not layer.built:
        return {}
    with keras_api.new_call_context(layer, training=True):
        capture, found = Capture(graph or layer, context), None
        with contextlib.suppress(NotDry):
            if graph is not None and undo_log.is_changed(graph, graph_api.RUN):
                inputs = list(map(graph_api.stand_in, graph.inputs))
                capture.run(capture.run_graph, graph, inputs, graph_api.passed_down(True))
            elif graph is None and (inputs := _inputs_of(layer)):
                found = _call(capture, layer, inputs)
    if isinstance(found, str):
        return {id(layer): Choice(Route("stock", found))}
    by_id: dict[int, Choice] = {}
    for run in capture.runs:
        by_call = choices.of_run(run)
        by_id |= dict(zip(map(id, run.callees), by_call, strict=True))
        by_id |= {id(caller): by_call[call] for caller, call in run.notable()}
    return by_id


def _call(capture: Capture, layer: keras.Layer, inputs: list[Any]) -> Any:
    options = keras_api.with_training(layer, {}, True)
    if reading.has_kernel(layer):
        options |= dict(zip(["residual"], inputs[1:], strict=False))
        return capture.run(capture.call_own, layer, inputs[0], options)
    if undo_log.is_changed(layer, recurrent_api.LOOP):
        states = [keras.KerasTensor((inputs[0].shape[0], n)) for n in layer.state_size]
        return capture.run(
            recurrent.record, capture, layer, recurrent.Operands(inputs[0], *states), True
        )
    if undo_log.is_changed(layer, "call") and not undo_log.is_foreign(layer, "call"):
        capture.run(capture.follow, layer, inputs, options)
    return None


def _inputs_of(layer: keras.Layer) -> list[Any]:
    node = graph_api.last_node(layer)
    shapes = [x.shape for x in graph_api.operands(node) if hasattr(x, "shape")] if node else []
    shapes = shapes or [keras_api.built_shape(layer)]
    if not all(shape and isinstance(shape[-1], int | None) for shape in shapes):
        return []
    return [graph_api.stand_in(keras.KerasTensor(shape, layer.compute_dtype)) for shape in shapes]
