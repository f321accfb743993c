"""What a convolution's kernels are given. A dense layer is one with no axes."""

import enum
from dataclasses import dataclass
from typing import Any

from keras_fastnorm.ops.producer import Producer
from keras_fastnorm.ops.recipe import Part, Recipe
from keras_fastnorm.ops.tensors import dtype_of, read
from keras_fastnorm.ops.windows import Axis, Window

SMALL_MAP = "a map smaller than its kernel"


class Layout(enum.IntEnum):
    """Of the weights, as in csrc/fastnorm.h."""

    PLAIN = 0
    DEPTHWISE = 1
    TRANSPOSED = 2
    MATRIX = 3


@dataclass(kw_only=True)
class Conv(Producer):
    """With channels last."""

    kernel: Any
    bias: Any = None
    layout: Layout
    axes: tuple[Axis, ...] = ()
    same: bool = False
    growth: tuple[int, ...] = ()  # transposed, an axis has (inputs - 1) * stride + this outputs
    pointwise: Any = None  # a separable one's second kernel
    contracted: int = 1  # how many of x's last axes a matrix takes, with as many of its first
    # The rows and the columns, where it has just those, of known size; and has no dilation,
    # groups, depth multiplier or second kernel.
    windows: tuple[Window, Window] | None = None
    measures: bool = False  # whether a norm after it would use the output's moments
    # A norm after it by fixed statistics, as variables; its x is None. If no gradient is wanted, a
    # kernel may run that too, with the residual.
    ending: Recipe | None = None
    frozen: bool = False  # whether none is likely to be, whatever the framework records
    parts: tuple[Part, ...] = ()  # that lie side by side in x's channels

    @property
    def depthwise(self) -> bool:
        return self.layout is Layout.DEPTHWISE

    def parameters(self) -> list[Any]:
        """The kernel, then the bias if there is one, in x's dtype."""
        weights = [self.kernel] if self.bias is None else [self.kernel, self.bias]
        return [read(weight, dtype_of(self.x)) for weight in weights]
