"""Zero padding. It is fused into a convolution or a pool after it, and then never materialized."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from keras import ops

from keras_fastnorm.graph.types import Value
from keras_fastnorm.ops import windows
from keras_fastnorm.ops.base import Op, Output
from keras_fastnorm.ops.builder import Builder, Reader
from keras_fastnorm.ops.windows import Axis


@dataclass(frozen=True, kw_only=True)
class Pad(Op):
    name = "pad"

    zeros: tuple[tuple[int, int], ...]  # before and after each axis but the first and the last

    def outputs(self, shape: Any, *others: Any) -> tuple[Output, ...]:
        pairs = zip(self.zeros, shape[1:-1], strict=True)
        sizes = [Axis(1, 1, 1, *zeros).outputs(n, False) for zeros, n in pairs]
        return (Output((shape[0], *sizes, shape[-1])),)

    def reference(self, x: Any) -> Sequence[Any]:
        return [ops.pad(x, [(0, 0), *self.zeros, (0, 0)])]


def _read(builder: Builder, layer: Any, x: Value) -> Value | str:
    if layer.data_format != "channels_last":
        return "no kernel for channels first"
    zeros = [layer.padding] if len(x.shape) == 3 else layer.padding
    if len(zeros) != len(x.shape) - 2 or not all([windows.are_sizes(n, 2, 0) for n in zeros]):
        return windows.UNUSUAL
    return builder.add(Pad(zeros=tuple([(n[0], n[1]) for n in zeros])), x)[0]


READERS: dict[type, Reader] = dict.fromkeys(windows.of_each_rank("ZeroPadding{}D"), _read)
