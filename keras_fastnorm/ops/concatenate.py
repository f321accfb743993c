"""Concatenation along the channels. A convolution after it may read the parts instead."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from keras import layers, ops

from keras_fastnorm.compat import graph_api
from keras_fastnorm.graph.types import Value
from keras_fastnorm.ops.base import Op, Output
from keras_fastnorm.ops.builder import Builder, Reader
from keras_fastnorm.ops.tensors import known


@dataclass(frozen=True, kw_only=True)
class Concatenate(Op):
    name = "concatenate"

    def outputs(self, shape: Any, *others: Any) -> tuple[Output, ...]:
        return (Output((*shape[:-1], shape[-1] + sum([x.shape[-1] for x in others]))),)

    def reference(self, *parts: Any) -> Sequence[Any]:
        return [ops.concatenate(parts, -1)]


@dataclass(frozen=True, kw_only=True)
class SplitKernel(Op):
    """Cuts a convolution's kernel into the slices that read each part."""

    name = "split_kernel"

    ends: tuple[int, ...]  # the channel at which each part but the last ends

    def outputs(self, shape: Any, *others: Any) -> tuple[Output, ...]:
        bounds = zip((0, *self.ends), (*self.ends, shape[-2]), strict=True)
        return tuple(Output((*shape[:-2], end - start, shape[-1])) for start, end in bounds)

    def reference(self, kernel: Any) -> Sequence[Any]:
        return list(ops.split(kernel, list(self.ends), -2))


def _read(builder: Builder, layer: Any, *parts: Value) -> Value | str:
    shapes = [known(x.shape) for x in parts]
    alike = all([shape[:-1] == shapes[0][:-1] and shape[-1:] != (None,) for shape in shapes])
    if not alike or not shapes[0] or layer.axis not in (-1, len(shapes[0]) - 1):
        return "joins along another axis than the channels"
    return builder.add(Concatenate(), *parts)[0]


READERS: dict[type, Reader] = dict.fromkeys(
    (layers.Concatenate, graph_api.operation("Concatenate")), _read
)
