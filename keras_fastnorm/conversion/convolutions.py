"""Gives convolutions faster or leaner forms, on TensorFlow on a CPU."""

import weakref
from typing import Any

import keras
from keras.layers import Conv2D, DepthwiseConv2D

from keras_fastnorm import patches
from keras_fastnorm.compat import graph_api, keras_api
from keras_fastnorm.conversion import sources
from keras_fastnorm.ops import routes, windows
from keras_fastnorm.ops.norm_spec import dtype_of, read
from keras_fastnorm.ops.routes import Route

_small_form: weakref.WeakKeyDictionary[keras.Layer, str] = weakref.WeakKeyDictionary()
_last_route: weakref.WeakKeyDictionary[keras.Layer, Route] = weakref.WeakKeyDictionary()


def applies_to(layer: keras.Layer) -> bool:
    if keras.backend.backend() != "tensorflow" or type(layer) not in (Conv2D, DepthwiseConv2D):
        return False
    grouping = layer.groups if type(layer) is Conv2D else layer.depth_multiplier
    plain = (layer.data_format, layer.dilation_rate, grouping) == ("channels_last", (1, 1), 1)
    return plain and "call" not in vars(layer)


def install(layer: keras.Layer) -> None:
    def call(inputs: Any) -> Any:
        y = None
        if _takes(layer, inputs) and not keras_api.in_symbolic_scope():
            y = (_dense if type(layer) is Conv2D else _depthwise)(layer, inputs)
        if y is None:
            return patches.stock(layer, "call")(inputs)
        return y if layer.activation is None else layer.activation(y)

    patches.install(layer, "call", call)


def _takes(layer: keras.Layer, inputs: Any) -> bool:
    """Whether all sizes but the batch's are known, and Keras would have no error to raise."""
    shape = graph_api.static_shape(inputs) or ()
    if len(shape) != 4 or not all(shape[1:]) or "convolution_op" in vars(layer):
        return False
    large = all(size >= kernel for size, kernel in zip(shape[1:3], layer.kernel_size, strict=True))
    return (large or layer.padding == "same") and dtype_of(inputs) == layer.compute_dtype


def _parameters(layer: keras.Layer) -> tuple[Any, Any]:
    dtype = layer.compute_dtype
    return read(layer.kernel, dtype), read(layer.bias, dtype) if layer.use_bias else None


def _windows(layer: keras.Layer, source: sources.Source) -> list[windows.Window]:
    axes = (source.unpadded.shape[1:3], layer.kernel_size, layer.strides, source.padding)
    same = layer.padding == "same"
    return [
        windows.window(n, k, stride, same, zeros) for n, k, stride, zeros in zip(*axes, strict=True)
    ]


def _small_map_form(layer: Conv2D, inputs: Any) -> str:
    from keras_fastnorm.ops import small_conv

    return small_conv.choose_form(inputs, layer.kernel_size, layer.strides)


def _dense(layer: Conv2D, inputs: Any) -> Any:
    """The output before the activation, or None where Keras' own code is as good."""
    from keras_fastnorm.compat import tf_api
    from keras_fastnorm.ops import conv, small_conv

    _small_form[layer] = _small_map_form(layer, inputs)
    if _small_form[layer]:
        kernel, bias = _parameters(layer)
        y = small_conv.convolve(inputs, kernel, layer.strides)
        return y if bias is None else keras.ops.add(y, bias)
    if not layer.trainable or not tf_api.tape_is_recording():
        return None
    route = routes.choose(inputs, training=keras_api.called_for_training())
    if route.name != "native":
        _last_route[layer] = route
        return None
    obstacle, source = conv.weight_kernel_obstacle(layer.compute_dtype), sources.of(inputs)
    _last_route[layer] = Route("framework", obstacle) if obstacle else route
    if obstacle and not source.remake:
        return None
    geometry = conv.Dense(*_windows(layer, source))
    return conv.convolve(geometry, inputs, *_parameters(layer), source.remake)


def _depthwise(layer: DepthwiseConv2D, inputs: Any) -> Any:
    from keras_fastnorm.ops import conv, depthwise

    route = routes.choose(inputs, training=keras_api.called_for_training())
    if route.name == "native" and layer.compute_dtype != "float32":
        route = Route("framework", f"no kernel for {layer.compute_dtype}")
    _last_route[layer] = route
    if route.name != "native":
        return None
    source, (kernel, bias) = sources.of(inputs), _parameters(layer)
    geometry = depthwise.Depthwise(*_windows(layer, source))
    if source.remake and layer.trainable:
        y = conv.convolve(geometry, source.unpadded, kernel, None, source.remake)
    else:
        y = geometry.forward(source.unpadded, kernel)
    return y if bias is None else keras.ops.add(y, bias)


def small_map_form(layer: keras.Layer) -> str:
    """The form of the last call, or the one it would take; empty for TensorFlow's own."""
    if type(layer) is not Conv2D or not patches.installed(layer, "call"):
        return ""
    if layer in _small_form:
        return _small_form[layer]
    inputs = [x for x in graph_api.symbolic_inputs(layer) if _takes(layer, x)]
    return next(filter(None, (_small_map_form(layer, x) for x in inputs)), "")


def describe(layer: keras.Layer) -> str:
    """What ran in a converted convolution's last call, where it had a choice."""
    if layer not in _last_route or not patches.installed(layer, "call"):
        return ""
    kind = "convolutions' weight gradients" if type(layer) is Conv2D else "depthwise convolutions"
    return f"{kind}: {_last_route[layer]}"
