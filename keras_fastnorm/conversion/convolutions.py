"""Gives convolutions faster or leaner forms, on TensorFlow on a CPU."""

import weakref
from typing import Any

import keras
from keras.layers import Conv2D, DepthwiseConv2D

from keras_fastnorm import patches
from keras_fastnorm.compat import graph_api, keras_api
from keras_fastnorm.conversion import sources
from keras_fastnorm.ops import routes
from keras_fastnorm.ops.norm_spec import dtype_of, read
from keras_fastnorm.ops.routes import Route

_HOOKS = {Conv2D: "convolution_op", DepthwiseConv2D: "call"}
_small_form: weakref.WeakKeyDictionary[keras.Layer, str] = weakref.WeakKeyDictionary()
_depthwise_route: weakref.WeakKeyDictionary[keras.Layer, Route] = weakref.WeakKeyDictionary()


def applies_to(layer: keras.Layer) -> bool:
    if keras.backend.backend() != "tensorflow" or type(layer) not in _HOOKS:
        return False
    grouping = layer.groups if type(layer) is Conv2D else layer.depth_multiplier
    plain = (layer.data_format, layer.dilation_rate, grouping) == ("channels_last", (1, 1), 1)
    return plain and _HOOKS[type(layer)] not in vars(layer)


def install(layer: keras.Layer) -> None:
    def convolution_op(inputs: Any, kernel: Any) -> Any:
        return _convolve(layer, inputs, kernel)

    def call(inputs: Any) -> Any:
        return _call_depthwise(layer, inputs)

    patches.install(layer, _HOOKS[type(layer)], convolution_op if type(layer) is Conv2D else call)


def _has_known_sizes(inputs: Any) -> bool:
    return all((graph_api.static_shape(inputs) or (None, None))[1:])


def _keeps_input(layer: keras.Layer) -> bool:
    return layer.trainable and keras_api.called_for_training()


def _small_map_form(layer: Conv2D, inputs: Any) -> str:
    from keras_fastnorm.ops import small_conv

    if layer.padding != "same" or not _has_known_sizes(inputs):
        return ""
    return small_conv.choose_form(inputs, layer.kernel_size, layer.strides)


def _convolve(layer: Conv2D, inputs: Any, kernel: Any) -> Any:
    from keras_fastnorm.ops import recompute, small_conv

    if not keras_api.in_symbolic_scope():
        _small_form[layer] = _small_map_form(layer, inputs)
        if _small_form[layer]:
            return small_conv.convolve(inputs, kernel, layer.strides)
        remake = sources.of(inputs).remake
        if remake and _keeps_input(layer) and _has_known_sizes(inputs):
            conv = recompute.Dense(inputs.shape[1:], kernel.shape, layer.strides, layer.padding)
            return recompute.convolve(conv, inputs, read(kernel, dtype_of(inputs)), remake)
    return patches.stock(layer, "convolution_op")(inputs, kernel)


def _call_depthwise(layer: DepthwiseConv2D, inputs: Any) -> Any:
    from keras_fastnorm.ops import depthwise, recompute

    stock = patches.stock(layer, "call")
    if keras_api.in_symbolic_scope():
        return stock(inputs)
    route = routes.choose(inputs, training=keras_api.called_for_training())
    if route.name == "native" and (dtype_of(inputs) != "float32" or not _has_known_sizes(inputs)):
        route = Route("framework", "our kernel needs float32 images of a known size")
    _depthwise_route[layer] = route
    if route.name != "native":
        return stock(inputs)
    x, padding, remake = sources.of(inputs)
    axes = zip(x.shape[1:3], layer.kernel_size, layer.strides, padding, strict=True)
    same = layer.padding == "same"
    conv = depthwise.Convolution(*(depthwise.window(n, k, s, same, p) for n, k, s, p in axes))
    if min(conv.rows.outputs, conv.columns.outputs) < 1:
        return stock(inputs)  # it has an error for this
    kernel = read(layer.kernel, "float32")
    if remake and _keeps_input(layer):
        y = recompute.convolve(conv, x, kernel, remake)
    else:
        y = conv.forward(x, kernel)
    if layer.use_bias:
        y = keras.ops.add(y, layer.bias)
    return y if layer.activation is None else layer.activation(y)


def small_map_form(layer: keras.Layer) -> str:
    """The form of the last call, or the one it would take; empty for TensorFlow's own."""
    if type(layer) is not Conv2D or not patches.installed(layer, "convolution_op"):
        return ""
    if layer in _small_form:
        return _small_form[layer]
    return next(filter(None, (_small_map_form(layer, x) for x in graph_api.symbolic_inputs(layer))), "")


def depthwise_route(layer: keras.Layer) -> Route | None:
    """The route of a converted depthwise layer's last call, if there was one."""
    return _depthwise_route.get(layer) if patches.installed(layer, "call") else None
