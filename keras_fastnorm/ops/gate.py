"""A tensor times a gate: per image and channel (squeeze-and-excite), or per element (SwiGLU)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from keras import layers, ops

from keras_fastnorm.compat import graph_api
from keras_fastnorm.graph.types import Value
from keras_fastnorm.ops.base import Op, Output, Pullback, Run, Upstream, with_prologue
from keras_fastnorm.ops.builder import Builder, Reader
from keras_fastnorm.ops.reshape import reshaped
from keras_fastnorm.ops.tensors import sizes_of


@dataclass(frozen=True, kw_only=True)
class Gate(Op):
    """Inputs: x and the gate, which is [images, channels] or has x's shape."""

    name = "gate"
    has_prologue = True

    def reference(self, x: Any, gate: Any) -> Sequence[Any]:
        if len(gate.shape) == len(x.shape):
            return [x * gate]
        return [x * ops.reshape(gate, (-1, *[1] * (len(x.shape) - 2), gate.shape[-1]))]

    def saved(self, inputs: Any, outputs: Any, needed: Sequence[bool]) -> Sequence[Any]:
        return tuple(inputs)

    def backward(self, run: Run, saved: Any, up: Upstream) -> Sequence[Any]:
        outputs = Output(up.shape), Output(sizes_of(saved[1]))
        return run(with_prologue(self, "gate_backward", (*saved, up.dy), *outputs))

    def gate_backward(self, pullback: Pullback, shapes: Any, x: Any, gate: Any, dy: Any) -> Any:
        return pullback(lambda *xs: self.reference(*xs)[0], [x, gate], dy)


def _read(builder: Builder, layer: Any, *operands: Value) -> Value | str:
    for x, gate in (operands, operands[::-1]) if len(operands) == 2 else ():
        if len(x.shape) < 3 or not isinstance(x.shape[-1], int):
            continue
        images, ones, channels = x.shape[0], (1,) * (len(x.shape) - 2), x.shape[-1]
        # `Multiply` inserts missing axes after the batch axis; `ops.multiply` puts them in front.
        flat = isinstance(layer, layers.Multiply) and gate.shape == (images, channels)
        if flat or gate.shape == (images, *ones, channels):
            return builder.add(Gate(), x, reshaped(builder, gate, 1, channels))[0]
    return "is not a gate of each image's channels"


READERS: dict[type, Reader] = dict.fromkeys(
    (layers.Multiply, graph_api.operation("Multiply")), _read
)
