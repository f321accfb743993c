"""Why a layer is left to Keras, and what its user could change."""

import keras
from keras import layers

from keras_fastnorm.compat import graph_api, keras_api, recurrent_api
from keras_fastnorm.graph import guards, reading, recurrent
from keras_fastnorm.graph.recorder import NO_KERNELS
from keras_fastnorm.native import library
from keras_fastnorm.ops.activate import WITHOUT_KERNELS
from keras_fastnorm.ops.kernels import VARIABLE
from keras_fastnorm.patching import undo_log
from keras_fastnorm.patching.convert import unseen_reason

NOT_CONVERTED, NOT_FUSED, NOT_BUILT = "not converted", "not fused", "it has not been built"
_LARGER_BATCH = "A larger batch would run in our kernel."
# By some words of the cause.
_ADVICE = {
    NOT_CONVERTED: "Pass `FastNormCallback()` to `fit`, or call `convert(model)`.",
    NOT_FUSED: "Pass `FastNormCallback()` to the `fit` after each `compile`.",
    NOT_BUILT: "Give the model an `Input`, or call it once.",
    VARIABLE: "Unset that variable.",
    "compiled library": library.REMEDY,
    "compiled by XLA": "Compare with `jit_compile=False`.",
    "may be exported": "Use `predict` or a `Predictor`.",
    "channels first": 'Use `data_format="channels_last"`.',
    "channels are unknown": "Give the `Input` its number of channels.",
    "so few": _LARGER_BATCH,
    "so small a layer": _LARGER_BATCH,
    "no kernel for float64": "Use float32.",
    "a subclass (": "Hold Keras' layer in a layer of your own, in place of subclassing it.",
    "Cell in an RNN": "`LSTM` and `GRU` layers have kernels.",
    "activation other than": "The default activations have a kernel.",
    "asks for cuDNN": 'Pass `use_cudnn="auto"`.',
    "`unroll` with a mask": "Pass `unroll=False`.",
}


def with_advice(cause: str) -> str:
    advice = next((advice for words, advice in _ADVICE.items() if words in cause), "")
    return f"{cause}. {advice}" if advice else cause


def by_settings(layer: keras.Layer) -> str | None:
    """For a layer of a kind that we have kernels for, what rules them out in any call."""
    if isinstance(layer, layers.RNN):
        is_converted = undo_log.is_changed(layer, recurrent_api.LOOP)
        if why := recurrent.why_stock(layer):
            return why
        return None if is_converted else unseen_reason(layer, type(layer)) or NOT_CONVERTED
    if not issubclass(type(layer), tuple(reading.WITH_KERNELS)):
        return None
    if layer.quantization_mode:  # Keras then passes by `call`, so no later call leaves a note
        return f"it is quantized to {layer.quantization_mode}"
    if not reading.has_kernel(layer):
        return f"a subclass ({type(layer).__name__})"
    if undo_log.is_changed(layer, NO_KERNELS) and undo_log.last(layer) is None:
        return NOT_CONVERTED
    if alteration := guards.alteration(layer):
        return f"it {alteration}"
    if undo_log.is_foreign(layer, "call") and undo_log.last(layer) is None:
        return f"it {guards.watcher(layer)}"
    if type(layer) in reading.WITH_KERNELS and not undo_log.is_changed(layer, "call"):
        return unseen_reason(layer, type(layer)) or NOT_CONVERTED
    return getattr(layer, "_unseen_reason", "") or None


def by_kind(layer: keras.Layer, was_reached: bool, is_converted: bool) -> str:
    """For a layer that is left to Keras though no kernel has declined it."""
    cls = type(layer)
    if reading.has_kernel(layer) or cls in recurrent_api.CELLS:
        if was_reached:
            return "our kernel for it runs only on a CPU"
        return "it has not been called" if layer.built else NOT_BUILT
    if (cls in reading.READERS and cls not in WITHOUT_KERNELS) or cls is layers.Dropout:
        if not is_converted:
            return NOT_CONVERTED
        if watcher := guards.watcher(layer):
            return f"it {watcher}"
        return "it gains only inside the kernel of a layer next to it, and none can take it"
    if graph_api.only_moves_data(cls):
        return "it only moves data, so a kernel would gain little"
    if keras_api.is_stock(cls.call):
        return f"we have no kernel for {cls.__name__} layers"
    return "it is not one of Keras' layers, and we have no kernel for its own ops"
