"""What a convolution's kernels are given. Its reference is the layer's own `call`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from keras_fastnorm.ops.tensors import dtype_of, read

SMALL_MAP = "a map smaller than its kernel"


class Window(NamedTuple):
    """One axis: output i reads inputs i * stride - before + [0, kernel), where they exist."""

    inputs: int
    outputs: int
    kernel: int
    stride: int
    before: int


def window(
    size: int, kernel: int, stride: int, same: bool, extra: Sequence[int] = (0, 0)
) -> Window:
    """For an input that is first given `extra` zeros, before and after."""
    padded = size + sum(extra)
    outputs = math.ceil((padded if same else padded - kernel + 1) / stride)
    own = max((outputs - 1) * stride + kernel - padded, 0) // 2
    return Window(size, outputs, kernel, stride, extra[0] + own)


@dataclass
class Conv:
    """A 2D convolution with channels last, and no dilation, groups or depth multiplier."""

    x: Any
    kernel: Any
    bias: Any  # or None
    rows: Window
    columns: Window
    depthwise: bool
    # Computes x again from what is kept anyway, so that the backward pass needn't keep it.
    remake: Callable[[], Any] | None

    def parameters(self) -> list[Any]:
        """The kernel, then the bias if there is one, in x's dtype."""
        weights = [self.kernel] if self.bias is None else [self.kernel, self.bias]
        return [read(weight, dtype_of(self.x)) for weight in weights]
