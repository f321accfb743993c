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


def _parameters(layer: keras.Layer) -> list[Any]:
    """The kernel, then the bias if there is one."""
    weights = [layer.kernel, layer.bias] if layer.use_bias else [layer.kernel]
    return [read(weight, layer.compute_dtype) for weight in weights]


def _windows(layer: keras.Layer, source: sources.Source) -> list[windows.Window]:
    axes = (source.unpadded.shape[1:3], layer.kernel_size, layer.strides, source.padding)
    same = layer.padding == "same"
    return [
        windows.window(n, k, stride, same, zeros) for n, k, stride, zeros in zip(*axes, strict=True)
    ]


def _small_map_form(layer: Conv2D, inputs: Any) -> str:
    from keras_fastnorm.ops import small_conv

    return small_conv.choose_form(inputs, layer.kernel_size, layer.strides)


def _obstacle(layer: keras.Layer) -> str:
    from keras_fastnorm.ops import native_conv

    if layer.compute_dtype != "float32":
        return f"no kernel for {layer.compute_dtype}"
    if type(layer) is DepthwiseConv2D:
        return ""
    return native_conv.dense_obstacle(layer.kernel_size, layer.strides, layer.filters)


def _runs_native(layer: keras.Layer, inputs: Any) -> bool:
    route = routes.choose(inputs, training=keras_api.called_for_training())
    if route.name == "native" and (obstacle := _obstacle(layer)):
        route = Route("framework", obstacle)
    _last_route[layer] = route
    return route.name == "native"


def _dense(layer: Conv2D, inputs: Any) -> Any:
    """The output before the activation, or None where Keras' own code is as good."""
    from keras_fastnorm.compat import tf_api
    from keras_fastnorm.ops import conv, native_conv, small_conv

    _small_form[layer] = _small_map_form(layer, inputs)
    if _small_form[layer]:
        kernel, *bias = _parameters(layer)
        return _add_bias(small_conv.convolve(inputs, kernel, layer.strides), bias)
    if not tf_api.tape_is_recording():
        return None
    native, source = _runs_native(layer, inputs), sources.of(inputs)
    # A frozen layer's backward pass doesn't need its input.
    remake = source.remake if layer.trainable else None
    if not native and not remake:
        return None
    kind = native_conv.Dense if native else conv.StockDense
    return conv.convolve(kind(*_windows(layer, source)), inputs, _parameters(layer), remake)


def _depthwise(layer: DepthwiseConv2D, inputs: Any) -> Any:
    from keras_fastnorm.ops import conv, native_conv

    if not _runs_native(layer, inputs):
        return None
    source, (kernel, *bias) = sources.of(inputs), _parameters(layer)
    geometry = native_conv.Depthwise(*_windows(layer, source))
    remake = source.remake if layer.trainable else None
    return _add_bias(conv.convolve(geometry, source.unpadded, [kernel], remake), bias)


def _add_bias(y: Any, bias: list[Any]) -> Any:
    return keras.ops.add(y, *bias) if bias else y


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
    kind = "convolutions" if type(layer) is Conv2D else "depthwise convolutions"
    return f"{kind}: {_last_route[layer]}"
