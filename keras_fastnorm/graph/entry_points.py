"""The methods that `convert` puts on layers. Each starts a capture, or runs Keras' own code."""

import sys
from typing import Any

import keras

from keras_fastnorm.backends import BACKEND
from keras_fastnorm.compat import graph_api, keras_api, recurrent_api
from keras_fastnorm.graph import autocast, losses, reading, recurrent, subclassed
from keras_fastnorm.graph.capture import Capture
from keras_fastnorm.ops.kernels import Route
from keras_fastnorm.patching import undo_log


def layer_call(layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
    """Replaces `call` on a stock layer that has a kernel. It serves calls outside any capture."""
    found = run_layer(layer, args[0], kwargs) if len(args) == 1 else None
    return undo_log.stock(layer, "call")(*args, **kwargs) if found is None else found


def run_layer(layer: keras.Layer, x: Any, kwargs: dict[str, Any]) -> Any:
    """Runs one layer as a graph of its own. Returns None if Keras' own code must run instead."""
    if keras_api.in_symbolic_scope():
        return None
    if isinstance(layer, keras.layers.BatchNormalization):
        x = keras_api.as_norm_input(layer, x, kwargs.get("mask"))
    capture = Capture(layer)
    found = capture.run(capture.call_own, layer, x, kwargs)
    if not isinstance(found, str):
        return found[0]
    _note_stock(layer, found)
    return None


def _note_stock(layer: keras.Layer, reason: str) -> None:
    if not BACKEND.is_compiling():
        undo_log.note_route(layer, Route("stock", reason))


def recurrent_loop(
    layer: Any, sequences: Any, initial_state: Any, mask: Any, training: Any = False
) -> Any:
    """Replaces an RNN's loop. Of (last output, outputs, states), only what `call` uses is valid."""
    stock = undo_log.stock(layer, recurrent_api.LOOP)
    if keras_api.in_symbolic_scope():
        return stock(sequences, initial_state, mask, training)
    found: Any = recurrent.why_stock(layer)
    states, masks = keras.tree.flatten(initial_state), keras.tree.flatten(mask)
    if training.__class__ not in reading.CONSTANTS or len(states) != len(layer.state_size):
        found = "it is given a tensor as `training`, or the wrong number of states"
    if not found:
        states = keras_api.tensors_of(states)
        if layer.stateful and BACKEND.changes_in_place:  # `call` overwrites them before backward
            states = [keras.ops.copy(state) for state in states]
        seen = None if masks[0] is None else keras.ops.cast(masks[0], "bool")
        h, c, *_ = *states, None
        factors = recurrent_api.dropout_factors(layer.cell, training)
        given = recurrent.Operands(sequences, h, c, seen, *factors)
        with autocast.scope(None):  # rounding would build up from step to step
            capture = Capture(layer)
            found = capture.run(recurrent.record, capture, layer, given, training)
    if isinstance(found, str):
        _note_stock(layer, found)
        return stock(sequences, initial_state, mask, training)
    return found[0], found[0], found[1:]


def run_graph(
    graph: keras.Function, inputs: Any, operation_fn: Any = lambda op: op, call_fn: Any = None
) -> Any:
    flat = keras.tree.flatten(inputs)
    if (
        call_fn is not None
        or keras_api.in_symbolic_scope()
        or len(flat) != len(graph.inputs)
        or any([isinstance(x, keras.KerasTensor) for x in flat])  # as when it is cloned
    ):
        stock = undo_log.stock(graph, graph_api.RUN)
        return stock(inputs, operation_fn=operation_fn, call_fn=call_fn)
    capture = Capture(graph)
    outputs = capture.run(
        losses.ending_in_loss(graph, capture, capture.run_graph),
        graph,
        flat,
        graph_api.passed_by(operation_fn),
    )
    return graph_api.pack_outputs(graph, outputs)


def users_call(layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
    stock = undo_log.stock(layer, "call")
    # A compiler reads the user's code itself, and fuses what is between our kernels.
    if BACKEND.reads_python() or keras_api.in_symbolic_scope():
        return stock(*args, **kwargs)
    # Frame 2 is the caller of our patch. A direct `layer.call(...)` by a user is not captured.
    if not sys._getframe(2).f_globals.get("__name__", "").startswith("keras."):
        return BACKEND.as_users_code(type(layer).call)(layer, *args, **kwargs)
    is_symbolic = any(isinstance(x, keras.KerasTensor) for x in keras.tree.flatten([args, kwargs]))
    if is_symbolic or subclassed.why_not_captured(layer):
        return stock(*args, **kwargs)
    capture = Capture(layer)
    return capture.run(losses.ending_in_loss(layer, capture, capture.follow), layer, args, kwargs)
