"""The mean of each channel of each image: global average pooling."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from keras import ops

from keras_fastnorm.compat import graph_api
from keras_fastnorm.graph.types import Value
from keras_fastnorm.ops import windows
from keras_fastnorm.ops.base import Launch, Op, Output, Pullback, Run, Upstream, plus
from keras_fastnorm.ops.builder import Builder, Reader
from keras_fastnorm.ops.reshape import reshaped


@dataclass(frozen=True, kw_only=True)
class Mean(Op):
    name = "mean"
    has_prologue = can_accumulate = True

    def outputs(self, shape: Any, *others: Any) -> tuple[Output, ...]:
        return (Output((shape[0], shape[-1])),)

    def reference(self, x: Any) -> Sequence[Any]:
        return [ops.mean(x, tuple(range(1, len(x.shape) - 1)))]

    def saved(self, inputs: Any, outputs: Any, needed: Sequence[bool]) -> Sequence[Any]:
        return (None,)

    def backward(self, run: Run, saved: Any, up: Upstream) -> Sequence[Any]:
        return run(Launch(self, "mean_backward", (up.dy, up.skip), (Output(up.shape),)))

    def mean_backward(self, pullback: Pullback, shapes: Any, dy: Any, skip: Any) -> Any:
        (dx,) = pullback(lambda x: self.reference(x)[0], [ops.zeros(shapes[0], "float32")], dy)
        return [plus(dx, skip)]


def _node(builder: Builder, x: Value, keepdims: bool) -> Value | str:
    if not isinstance(x.shape[-1], int):
        return "its channels are unknown while tracing"
    (y,) = builder.add(Mean(), x)
    return reshaped(builder, y, 1, *[1] * (len(x.shape) - 2) * keepdims, x.shape[-1])


def _read_layer(builder: Builder, layer: Any, x: Value) -> Value | str:
    if layer.data_format != "channels_last":
        return "no kernel for channels first"
    return _node(builder, x, bool(layer.keepdims))


def _read_op(builder: Builder, op: Any, x: Value) -> Value | str:
    rank, axes = len(x.shape), op.axis if isinstance(op.axis, list | tuple) else ()
    if rank not in (4, 5) or sorted([axis % rank for axis in axes]) != list(range(1, rank - 1)):
        return "it is not the mean of an image"
    return _node(builder, x, bool(op.keepdims))


READERS: dict[type, Reader] = {graph_api.operation("Mean"): _read_op}
READERS |= dict.fromkeys(windows.of_each_rank("GlobalAveragePooling{}D"), _read_layer)
