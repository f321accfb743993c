"""What a convolution's kernels are given. Its reference is the layer's own `call`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from keras_fastnorm.ops.kernels import Kernel
from keras_fastnorm.ops.tensors import dtype_of, read

SMALL_MAP = "a map smaller than its kernel"


class Window(NamedTuple):
    """One axis: output i reads inputs i * stride - before + [0, kernel), where they exist."""

    inputs: int
    outputs: int
    kernel: int
    stride: int
    before: int

    @property
    def after(self) -> int:
        """The zeros that the last output reads."""
        return max((self.outputs - 1) * self.stride + self.kernel - self.before - self.inputs, 0)

    @property
    def is_symmetric(self) -> bool:
        """Whether `before` zeros on both sides give the same outputs."""
        return (self.inputs + 2 * self.before - self.kernel) // self.stride + 1 == self.outputs


def window(
    size: int, kernel: int, stride: int, same: bool, extra: Sequence[int] = (0, 0)
) -> Window:
    """For an input that is first given `extra` zeros, before and after."""
    padded = size + sum(extra)
    outputs = (padded - (1 if same else kernel)) // stride + 1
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
    recipe: Any = None  # the same, as the `Normalized.recipe` of x

    def parameters(self) -> list[Any]:
        """The kernel, then the bias if there is one, in x's dtype."""
        weights = [self.kernel] if self.bias is None else [self.kernel, self.bias]
        return [read(weight, dtype_of(self.x)) for weight in weights]


@dataclass(frozen=True)
class ConvKernel(Kernel):
    bias_is_a_pass: bool = False  # over the output, which a norm after it can save
