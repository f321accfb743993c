"""What a layer or an op is to the patterns.

Patterns see nothing else of it, so a role is also the fingerprint of all that a plan assumed.
"""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
from keras import layers

from keras_fastnorm.backends import BACKEND
from keras_fastnorm.compat import graph_api, keras_api
from keras_fastnorm.ops import epilogue
from keras_fastnorm.ops.epilogue import Activation
from keras_fastnorm.ops.tensors import is_number
from keras_fastnorm.patching import undo_log


class Kind(enum.Enum):
    OTHER = enum.auto()
    INERT = enum.auto()  # it neither looks at another layer nor changes one
    PADDING = enum.auto()
    JOIN = enum.auto()
    CONVOLUTION = enum.auto()
    PRODUCT = enum.auto()  # a dense layer or a transposed convolution, which takes no padding
    POOL = enum.auto()
    MEAN = enum.auto()
    GATE = enum.auto()
    SAMPLE_NORM = enum.auto()
    NORM = enum.auto()
    ADD = enum.auto()
    ACTIVATION = enum.auto()


class Role(NamedTuple):
    kind: Kind
    activation: Activation | None = None  # what it is, or what a layer has built in
    obstacle: str = ""  # why it must be called as it is; reads on from its name
    dtype: str | None = None  # what a layer computes in; an op follows its inputs
    casts: bool = False  # whether it casts its inputs to that


FOLLOWERS = (layers.Add, layers.Activation, layers.ReLU, layers.LeakyReLU)
DEPTHWISE = (layers.DepthwiseConv1D, layers.DepthwiseConv2D)
SEPARABLE = (layers.SeparableConv1D, layers.SeparableConv2D)


def _of_each_rank(name: str) -> list[type]:
    return [getattr(layers, name.format(rank)) for rank in (1, 2, 3)]


# The layers with no state whose `call` we replace.
PRODUCERS: dict[type, Kind] = {
    **dict.fromkeys((*_of_each_rank("Conv{}D"), *DEPTHWISE, *SEPARABLE), Kind.CONVOLUTION),
    **dict.fromkeys(
        (*_of_each_rank("Conv{}DTranspose"), layers.Dense, layers.EinsumDense), Kind.PRODUCT
    ),
    **dict.fromkeys(_of_each_rank("MaxPooling{}D") + _of_each_rank("AveragePooling{}D"), Kind.POOL),
    **dict.fromkeys(_of_each_rank("GlobalAveragePooling{}D"), Kind.MEAN),
    **dict.fromkeys(
        (layers.LayerNormalization, layers.GroupNormalization, layers.RMSNormalization),
        Kind.SAMPLE_NORM,
    ),
}
PRODUCTS = (Kind.CONVOLUTION, Kind.PRODUCT)
_NO_ROLE = Role(Kind.OTHER)
_INERT = (
    *(Kind.INERT, Kind.PADDING, Kind.JOIN, Kind.ADD),
    *(Kind.ACTIVATION, Kind.POOL, Kind.MEAN, Kind.GATE),
)


def role_of(operation: Any) -> Role:
    reader = READERS.get(type(operation))
    role = reader(operation) if reader else _unknown(operation)
    if role is _NO_ROLE or not isinstance(operation, keras.Layer):
        return role
    obstacle = role.obstacle or watcher(operation)
    return Role(role.kind, role.activation, obstacle, operation.compute_dtype, operation.autocast)


def is_inert(role: Role) -> bool:
    return role.kind in _INERT and not role.obstacle


def is_converted(layer: keras.Layer) -> bool:
    return undo_log.is_changed(layer, "call")


def alteration(layer: keras.Layer) -> str:
    """What makes a layer of a stock class compute something else than that class did."""
    for name in ("call", *keras_api.HELPERS):
        method = getattr(type(layer), name, None)
        if method and (not keras_api.is_stock(method) or (name != "call" and name in vars(layer))):
            return f"has its own `{name}`"
    return ""


def watcher(layer: keras.Layer) -> str:
    """Why someone would notice if the layer were not called."""
    if undo_log.is_foreign(layer, "call") or not keras_api.is_stock(type(layer).__call__):
        return "has had its `call` wrapped or replaced"
    if BACKEND.is_hooked(layer):
        return "has a hook"
    return alteration(layer) or graph_api.observer(layer)


def _unknown(operation: Any) -> Role:
    if isinstance(operation, FOLLOWERS):
        kind = Kind.ADD if isinstance(operation, layers.Add) else Kind.ACTIVATION
        return Role(kind, obstacle=f"is a subclass ({type(operation).__name__})")
    if isinstance(operation, (layers.PReLU, layers.ELU, layers.Softmax)):
        return _activation("has no kernel")
    return Role(Kind.INERT) if graph_api.only_moves_data(operation) else _NO_ROLE


def _activation(found: Activation | str) -> Role:
    if isinstance(found, str):
        return Role(Kind.ACTIVATION, obstacle=found)
    return Role(Kind.ACTIVATION, found)


def _function(function: Any) -> Role:
    name = getattr(function, "__name__", "this activation")
    return _activation(epilogue.from_function(function) or f"has no kernel ({name})")


def _general_relu(relu: Any) -> Role:
    cap, slope = relu.max_value, relu.negative_slope
    if not all(map(is_number, (0 if cap is None else cap, slope, relu.threshold))):
        return _activation("has a setting that is not a number")
    if relu.threshold:
        return _activation("has a threshold")
    if cap is None:
        return _activation(Activation("leaky_relu", float(slope)) if slope else epilogue.RELU)
    if slope or cap <= 0:
        return _activation("has both a cap and a slope" if slope else "has no positive cap")
    return _activation(Activation("capped_relu", float(cap)))


def _leaky(relu: Any) -> Role:
    if not is_number(relu.negative_slope):
        return _activation("has a slope that is not a number")
    return _activation(Activation("leaky_relu", float(relu.negative_slope)))


def _producer(layer: keras.Layer) -> Role:
    kind = PRODUCERS[type(layer)]
    if not is_converted(layer) or kind not in PRODUCTS:
        return Role(kind) if is_converted(layer) else _NO_ROLE
    if isinstance(layer.activation, keras.Layer):
        return Role(kind, obstacle="has a layer as its activation")
    return Role(kind, own_activation(layer))


def own_activation(layer: keras.Layer) -> Activation | None:
    """Of a convolution or a dense layer. None if it has no kernel."""
    return epilogue.LINEAR if layer.activation is None else epilogue.from_function(layer.activation)


def _padding(layer: keras.Layer) -> Role:
    return Role(Kind.PADDING) if layer.data_format == "channels_last" else _NO_ROLE


# By exact class. `layers.py` adds its own.
READERS: dict[type, Callable[[Any], Role]] = {
    **dict.fromkeys(_of_each_rank("ZeroPadding{}D"), _padding),
    **dict.fromkeys(PRODUCERS, _producer),
    layers.Concatenate: lambda _: Role(Kind.JOIN),
    layers.Multiply: lambda _: Role(Kind.GATE),
    graph_api.GeluOp: lambda op: _activation(epilogue.gelu(op.approximate)),
    layers.BatchNormalization: lambda norm: Role(Kind.NORM) if is_converted(norm) else _NO_ROLE,
    **dict.fromkeys((layers.Add, graph_api.AddOp), lambda _: Role(Kind.ADD)),
    **dict.fromkeys((layers.ReLU, graph_api.GeneralReluOp), _general_relu),
    **dict.fromkeys((layers.LeakyReLU, graph_api.LeakyReluOp), _leaky),
    layers.Activation: lambda layer: _function(layer.activation),
    **dict.fromkeys(
        graph_api.ACTIVATION_OPS, lambda op: _function(graph_api.ACTIVATION_OPS[type(op)])
    ),
}
