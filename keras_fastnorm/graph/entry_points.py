"""The methods that `convert` puts on layers. Each starts a capture, or runs Keras' own code."""

import sys
from typing import Any

import keras

from keras_fastnorm.backends import BACKEND
from keras_fastnorm.compat import graph_api, keras_api
from keras_fastnorm.graph import losses, subclassed
from keras_fastnorm.graph.capture import Capture
from keras_fastnorm.ops.kernels import Route
from keras_fastnorm.patching import undo_log


def layer_call(layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
    """Of a stock layer that we have a kernel for, when it is called by itself."""
    found = run_layer(layer, args[0], kwargs) if len(args) == 1 else None
    return undo_log.stock(layer, "call")(*args, **kwargs) if found is None else found


def run_layer(layer: keras.Layer, x: Any, kwargs: dict[str, Any]) -> Any:
    """None if Keras' own code must run."""
    if keras_api.in_symbolic_scope():
        return None
    if isinstance(layer, keras.layers.BatchNormalization):
        x = keras_api.as_norm_input(layer, x, kwargs.get("mask"))
    capture = Capture(layer)
    found = capture.run(capture.call_own, layer, x, kwargs)
    if not isinstance(found, str):
        return found[0]
    if not BACKEND.is_compiling():
        undo_log.note_route(layer, Route("stock", found))
    return None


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
    # This function, its patch, and then the caller.
    if not sys._getframe(2).f_globals.get("__name__", "").startswith("keras."):
        return BACKEND.as_users_code(type(layer).call)(layer, *args, **kwargs)
    is_symbolic = any(isinstance(x, keras.KerasTensor) for x in keras.tree.flatten([args, kwargs]))
    if is_symbolic or subclassed.why_not_captured(layer):
        return stock(*args, **kwargs)
    capture = Capture(layer)
    return capture.run(losses.ending_in_loss(layer, capture, capture.follow), layer, args, kwargs)
