"""Which layers may compute in half precision.

bfloat16 turns 1001 into 1000, and float16 turns 1e5 into infinity. So half precision starts at the
first convolution, dense or embedding layer whose input is known to fit, and ends before the last
one on the way to an output. Only stock layers take part, since we can't know what others need.
"""

import enum
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import activations, layers, ops

from keras_fastnorm.compat import keras_api, trainer_api
from keras_fastnorm.layers import FusedBatchNormalization
from keras_fastnorm.patching.dataflow import Call, Dataflow


def _classes(names: str, ranks: Sequence[str] = ("",)) -> set[type]:
    return {getattr(layers, name.format(rank)) for name in names.split() for rank in ranks}


_ENTRIES = (
    _classes("Dense EinsumDense Embedding")
    | _classes("Conv{}D Conv{}DTranspose", "123")
    | _classes("DepthwiseConv{}D SeparableConv{}D", "12")
)
_NORMS = _classes("BatchNormalization LayerNormalization GroupNormalization")
_FOLLOWERS = (
    {FusedBatchNormalization, *_NORMS}
    | _classes("Activation ReLU LeakyReLU PReLU ELU Dropout Identity Flatten Reshape Permute")
    | _classes("Add Subtract Multiply Average Maximum Minimum Concatenate")
    | _classes("MaxPooling{}D AveragePooling{}D GlobalMaxPooling{}D GlobalAveragePooling{}D", "123")
    | _classes("ZeroPadding{}D Cropping{}D UpSampling{}D SpatialDropout{}D", "123")
)
# An op has no policy: it computes in its inputs' dtype. These keep their inputs' scale.
_MILD_OPS = {
    *("Add", "Subtract", "Multiply", "Mean", "Max", "Concatenate", "Stack", "Split", "GetItem"),
    *("Reshape", "Transpose", "Squeeze", "ExpandDims", "Pad"),
    *("ReLU", "Relu", "Relu6", "LeakyRelu", "Silu", "HardSilu", "Gelu", "Sigmoid", "Tanh"),
}
_WIDE_ACTIVATIONS = (activations.softmax, activations.log_softmax, activations.exponential)
_BOUNDED_ACTIVATIONS = (activations.softmax, activations.sigmoid, activations.tanh)
_MOST_CHANNELS = 4  # of an image
_MILD_CONSTANT = 8


class _Range(enum.IntEnum):
    RAW = enum.auto()  # it may have any scale
    FITS = enum.auto()
    HALF = enum.auto()  # it fits, and half precision has begun


def safe_layers(flow: Dataflow, trust_images: bool) -> list[keras.Layer]:
    """With `trust_images`, an input of an image's shape is taken to hold one: see `are_images`."""
    ends = _back_to_the_last_weights(flow)
    ranges = {
        number: _Range.FITS
        for number, x in flow.inputs.items()
        if x.dtype == "uint8" or (trust_images and len(x.shape) == 4 and _channel_axis(x.shape))
    }
    verdicts: dict[keras.Layer, bool] = {}
    for call in flow.calls:
        layer, kind = call.operation, type(call.operation)
        given = _joined(layer, [ranges.get(number, _Range.RAW) for number in call.inputs])
        safe = given >= _Range.FITS if kind in _ENTRIES else given is _Range.HALF
        safe = safe and _can_switch(layer) and not ends.intersection(call.outputs)
        if isinstance(layer, keras.Layer):  # a shared one must be safe in all its calls
            verdicts[layer] = verdicts.get(layer, True) and safe
        ranges |= dict.fromkeys(call.outputs, _Range.HALF if safe else _after(call, given))
    return [layer for layer, safe in verdicts.items() if safe]


def are_images(batch: Any) -> bool:
    """Whether a batch has arrays of an image's shape, and half precision holds all their values."""
    shaped = [x for x in keras.tree.flatten(batch) if len(getattr(x, "shape", ())) >= 4]
    images = [ops.cast(x, "float32") for x in shaped if _channel_axis(x.shape)]
    return bool(images) and all(map(_has_an_images_range, images))


def _channel_axis(shape: Any) -> int | None:
    """Negative; None if it is not an image's shape."""
    axis = -3 if keras.config.image_data_format() == "channels_first" else -1
    return axis if isinstance(shape[axis], int) and shape[axis] <= _MOST_CHANNELS else None


def _has_an_images_range(x: Any) -> bool:
    """No channel is huge, tiny, or a small spread about a large mean."""
    axes = [axis for axis in range(-len(x.shape), 0) if axis != _channel_axis(x.shape)]
    found = ops.max(ops.abs(x), axes), ops.mean(x, axes), ops.std(x, axes)
    most, mean, spread = map(ops.convert_to_numpy, found)
    varied = (spread >= np.maximum(np.abs(mean) / 16, 2**-10)) | (spread == 0)
    return bool(np.all(varied & (most <= 1024)))


def _back_to_the_last_weights(flow: Dataflow) -> set[int]:
    """The tensors that an output, or an op that needs its range, comes straight from."""
    ends = set(flow.ends)
    for call in reversed(flow.calls):
        is_layer = isinstance(call.operation, keras.Layer)
        inner = keras_api.all_layers(call.operation) if is_layer else []
        stops = any(isinstance(layer, tuple(_ENTRIES)) for layer in inner)
        if (ends.intersection(call.outputs) and not stops) or not (is_layer or _is_mild(call)):
            ends.update(call.inputs)
    return ends


def _joined(layer: Any, given: list[_Range]) -> _Range:
    if isinstance(layer, layers.Embedding):  # it doesn't cast its ids
        return _Range.FITS
    least = min(given, default=_Range.RAW)
    # Else one wide shortcut would keep a whole residual stream wide.
    return max(given) if isinstance(layer, layers.Add) and least >= _Range.FITS else least


def _can_switch(layer: Any) -> bool:
    if type(layer) not in _ENTRIES and type(layer) not in _FOLLOWERS:
        return False
    activation = getattr(layer, "activation", activations.linear)
    stock = getattr(activation, "__module__", "").startswith("keras.")
    watched = layer.activity_regularizer is not None or trainer_api.recomputes(layer)
    return stock and activation not in _WIDE_ACTIVATIONS and not watched


def _after(call: Call, given: _Range) -> _Range:
    """For a call that stays as it is."""
    layer = call.operation
    if not _is_mild(call):
        return _Range.RAW
    if _normalizes(layer) or getattr(layer, "activation", None) in _BOUNDED_ACTIVATIONS:
        return _Range.FITS
    return given


def _is_mild(call: Call) -> bool:
    """Whether its output is known to have about its inputs' scale, or a smaller one."""
    layer, constants = call.operation, call.constants
    if not isinstance(layer, keras.Layer):
        arithmetic = type(layer).__name__ in ("Add", "Subtract", "Multiply")
        return type(layer).__name__ in _MILD_OPS and (not arithmetic or _are_small(constants))
    if isinstance(layer, layers.Rescaling):
        return _are_small([layer.scale, layer.offset])
    activation = getattr(layer, "activation", None) or activations.linear
    stock = keras_api.is_stock(type(layer).call) and not isinstance(layer, layers.Lambda)
    tame = keras_api.is_stock(activation) and activation is not activations.exponential
    return stock and tame and not getattr(layer, "invert", False)


def _are_small(constants: Sequence[Any]) -> bool:
    return all(np.abs(ops.convert_to_numpy(x)).max() <= _MILD_CONSTANT for x in constants)


def _normalizes(layer: Any) -> bool:
    if isinstance(layer, layers.Normalization):  # until it is adapted, it changes nothing
        return bool(np.any(ops.convert_to_numpy(layer.variance) != 1))
    frozen = isinstance(layer, layers.BatchNormalization) and not layer.trainable
    return isinstance(layer, tuple(_NORMS)) and not frozen
