"""Runs a few light layers in NumPy, since a framework's call takes far longer than their work."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_fastnorm.graph import guards
from keras_fastnorm.graph.types import Node
from keras_fastnorm.ops.call import is_call, option_of
from keras_fastnorm.ops.concatenate import Concatenate
from keras_fastnorm.serving.plan import FrameworkCall, Slot, Slots, as_array

# Maps a call's input arrays to its outputs, or to None if the framework must handle these inputs.
Function = Callable[..., list[np.ndarray] | None]


class LightCall(NamedTuple):
    function: Function
    stock: FrameworkCall

    @property
    def inputs(self) -> list[Slot]:
        return self.stock.inputs

    def run(self, slots: Slots) -> None:
        found = self.function(*[x.array(slots) for x in self.inputs])
        if found is None:
            return self.stock.run(slots)
        slots.update(zip([y.index for y in self.stock.outputs], found, strict=False))


def of_node(node: Node, call: FrameworkCall) -> LightCall | FrameworkCall:
    if {x.dtype for x in (*call.inputs, *call.outputs)} != {"float32"}:
        return call
    if isinstance(node.op, Concatenate) and len(call.inputs) == len(node.inputs):
        return LightCall(lambda *parts: [np.concatenate(parts, -1)], call)
    is_softmax = is_call(node, "Softmax") and option_of(node, "mask") is None
    if is_softmax and option_of(node, "axis") in (-1, (-1,)) and node.outputs[0].shape[-1]:
        return LightCall(_softmax, call)
    return call


def of_layer(layer: Any, call: FrameworkCall) -> LightCall | FrameworkCall:
    if type(layer) is not keras.layers.Embedding or len(call.inputs) != 1:
        return call
    # With LoRA or quantized, its table is computed from several variables.
    is_plain = layer.dtype_policy.name == "float32" and len(layer.weights) == 1
    if not is_plain or guards.watcher(layer) or guards.alteration(layer):
        return call
    if len(call.outputs) != 1 + layer.mask_zero:
        return call
    return LightCall(functools.partial(_look_up, as_array(layer.weights[0])), call)


def _look_up(table: np.ndarray, ids: np.ndarray) -> list[np.ndarray] | None:
    """An embedding and its mask. None for an id out of range, where the backends differ."""
    if not ((ids >= 0) & (ids < len(table))).all():
        return None
    return [table.take(ids.astype(np.intp), 0), ids != 0]


def _softmax(x: np.ndarray) -> list[np.ndarray] | None:
    if not np.isfinite(x).all():
        return None
    with np.errstate(all="ignore"):
        powers = np.exp(x - x.max(-1, keepdims=True))
        return [powers / powers.sum(-1, keepdims=True)]
