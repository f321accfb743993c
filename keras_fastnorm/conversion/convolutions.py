"""Gives a convolution a faster form where TensorFlow's own is slow on a CPU."""

import weakref
from typing import Any

import keras

from keras_fastnorm import patches
from keras_fastnorm.compat import graph_api, keras_api

_HOOK = "convolution_op"
_last_form: weakref.WeakKeyDictionary[keras.Layer, str] = weakref.WeakKeyDictionary()


def applies_to(layer: keras.Layer) -> bool:
    return (
        keras.backend.backend() == "tensorflow"
        and type(layer) is keras.layers.Conv2D
        and (layer.padding, layer.data_format, layer.groups) == ("same", "channels_last", 1)
        and layer.dilation_rate == (1, 1)
        and layer.kernel_size != (1, 1)
        and _HOOK not in vars(layer)
    )


def install(layer: keras.layers.Conv2D) -> None:
    from keras_fastnorm.ops import small_conv

    def convolve(inputs: Any, kernel: Any) -> Any:
        form = small_conv.choose_form(inputs, layer.kernel_size, layer.strides)
        if not keras_api.in_symbolic_scope():
            _last_form[layer] = form
        if not form:
            return patches.stock(layer, _HOOK)(inputs, kernel)
        return small_conv.convolve(inputs, kernel, layer.strides)

    patches.install(layer, _HOOK, convolve)


def form_of(layer: keras.Layer) -> str:
    """The form of the last call, or the one it would take; empty for TensorFlow's own."""
    if not patches.installed(layer, _HOOK):
        return ""
    from keras_fastnorm.ops import small_conv

    if layer in _last_form:
        return _last_form[layer]
    inputs = graph_api.symbolic_inputs(layer)
    forms = (small_conv.choose_form(x, layer.kernel_size, layer.strides) for x in inputs)
    return next(filter(None, forms), "")
