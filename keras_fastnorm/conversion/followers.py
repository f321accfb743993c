"""Decides whether the layer or op that takes a norm's output can run inside its kernel."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
from keras import layers

from keras_fastnorm import patches
from keras_fastnorm.compat import graph_api
from keras_fastnorm.ops import activations
from keras_fastnorm.ops.activations import Activation
from keras_fastnorm.ops.norm_spec import dtype_of

LAYERS = (layers.Add, layers.Activation, layers.ReLU, layers.LeakyReLU)
ADDS = (layers.Add, graph_api.AddOp)


class Verdict(NamedTuple):
    add: bool = False
    activation: Activation | None = None
    reason: str = ""  # why an add or an activation can't; empty for anything else


def judge(operation: Any, own: Any, others: Sequence[Any], dtype: str, added: bool) -> Verdict:
    """Works on real and on symbolic tensors.

    Args:
        operation: What is called.
        own: A tensor with the shape of the norm's output.
        others: The call's other operands.
        dtype: That of the norm's output.
        added: Whether a residual has been added already.
    """
    kind = type(operation)
    if isinstance(operation, LAYERS):
        reason = _layer_obstacle(operation, dtype)
        if reason:
            return Verdict(reason=f"{operation.name} {reason}")
    if kind in ADDS:
        reason = "is a second add" if added else _add_obstacle(operation, own, others, dtype)
        return Verdict(reason=f"{operation.name} {reason}") if reason else Verdict(add=True)
    if kind in (layers.ReLU, graph_api.GeneralReluOp):
        found = _general_relu(operation)
    elif kind in (layers.LeakyReLU, graph_api.LeakyReluOp):
        found = _leaky(operation.negative_slope) or "has a slope that is not a number"
    elif kind is layers.Activation:
        name = getattr(operation.activation, "__name__", "this activation")
        found = activations.from_function(operation.activation) or f"has no kernel ({name})"
    elif kind in graph_api.ACTIVATION_OPS:
        found = activations.from_function(graph_api.ACTIVATION_OPS[kind]) or "has no kernel"
    elif isinstance(operation, layers.PReLU | layers.ELU | layers.Softmax):
        found = "has no kernel"
    else:
        return Verdict()
    if isinstance(found, str):
        return Verdict(reason=f"{operation.name} {found}")
    return Verdict(activation=found)


def _layer_obstacle(layer: keras.Layer, dtype: str) -> str:
    if type(layer) not in LAYERS:
        return f"is a subclass ({type(layer).__name__})"
    if patches.foreign(layer, "call") or graph_api.is_observed(layer):
        return "has a hook, an activity regularizer or rematerialization"
    return "" if layer.compute_dtype == dtype else f"computes in {layer.compute_dtype}"


def _add_obstacle(operation: Any, own: Any, others: Sequence[Any], dtype: str) -> str:
    if len(others) != 1:
        return f"has {len(others) + 1} inputs"
    (other,) = others
    if not isinstance(other, keras.KerasTensor) and not keras.ops.is_tensor(other):
        return "adds a constant"
    if not graph_api.is_dense(other):
        return "adds a sparse or ragged tensor"
    shape = graph_api.static_shape(other)
    if shape is None or shape != graph_api.static_shape(own):
        return "broadcasts"
    casts = isinstance(operation, keras.Layer) and operation.autocast
    fits = dtype_of(other) == dtype or (casts and keras.backend.is_float_dtype(other.dtype))
    return "" if fits else f"adds {dtype_of(other)} to {dtype}"


def _general_relu(relu: Any) -> Activation | str:
    cap, slope = relu.max_value, relu.negative_slope
    if not all(isinstance(value, int | float) for value in (cap or 0, slope, relu.threshold)):
        return "has a setting that is not a number"
    if relu.threshold:
        return "has a threshold"
    if cap is None:
        return Activation("leaky_relu", float(slope)) if slope else activations.RELU
    return "has both a cap and a slope" if slope else Activation("capped_relu", float(cap))


def _leaky(slope: Any) -> Activation | None:
    return Activation("leaky_relu", float(slope)) if isinstance(slope, int | float) else None
