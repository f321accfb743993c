"""What a converted `BatchNormalization` runs."""

import threading
from collections.abc import Callable
from typing import Any

import keras

from keras_fastnorm import norm_call, patches
from keras_fastnorm.compat import graph_api, keras_api
from keras_fastnorm.conversion import tags
from keras_fastnorm.conversion.pending import Pending

_waiting = threading.local()  # replicas are traced on threads of their own


def obstacle(layer: keras.layers.BatchNormalization) -> str:
    """Why a norm must be left alone, or an empty string."""
    if type(layer) is not keras.layers.BatchNormalization:
        return f"a subclass ({type(layer).__name__})"
    return "its `call` has been replaced" if patches.foreign(layer, "call") else ""


def is_converted(operation: object) -> bool:
    return type(operation) is keras.layers.BatchNormalization and patches.installed(
        operation, "call"
    )


def install(layer: keras.layers.BatchNormalization) -> None:
    def call(inputs: Any, training: Any = None, mask: Any = None) -> Any:
        if keras_api.in_symbolic_scope():
            return patches.stock(layer, "call")(inputs, training=training, mask=mask)
        finish, route = norm_call.start(layer, inputs, training, mask)
        if keras_api.in_torch_compile():
            return finish()
        pending = Pending(layer, inputs, finish, route)
        if mask is None and getattr(_waiting, "layer", None) is layer:
            _waiting.pending = pending
            return inputs
        return tags.output_of(pending)

    patches.install(layer, "call", call)


def call_deferred(layer: keras.Layer, call: Callable[[], Any]) -> Any:
    """Makes a converted norm's call give a `Pending`, unless its output is needed at once."""
    if graph_api.is_observed(layer):
        return call()
    _waiting.layer, _waiting.pending = layer, None
    try:
        output = call()
        return output if _waiting.pending is None else _waiting.pending
    finally:
        _waiting.layer = _waiting.pending = None
