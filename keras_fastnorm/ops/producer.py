"""What the kernels of layers with no state are given, and what they give back.

The reference of each is its layer's own `call`.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from keras_fastnorm.ops.epilogue import LINEAR, Activation
from keras_fastnorm.ops.kernels import Kernel
from keras_fastnorm.ops.recipe import Recipe
from keras_fastnorm.ops.windows import Axis


@dataclass(kw_only=True)
class Producer:
    """A kernel must heed `other`, and may ignore the rest."""

    x: Any
    other: Any = None  # a gate, or what is added to x before a norm
    residual: Any = None
    activation: Activation = LINEAR
    recipe: Recipe | None = None  # of x
    # Whether x has later uses. If they take `Produced.passed`, their gradient is added to ours
    # while that is in the cache.
    passes_on: bool = False

    def but(self, **changes: Any) -> Any:
        """As `dataclasses.replace`, in a tenth of the calls."""
        return type(self)(**{**self.__dict__, **changes})


class Produced(NamedTuple):
    y: Any
    passed: Any = None  # x, plus what was added to it
    recipe: Recipe | None = None  # of y
    moments: Any = None  # the mean and the variance of y's channels, with no gradient
    ended: bool = False  # whether y has been through a convolution's `ending`
    joined: bool = False  # whether a convolution has read x's `parts`, and not x


@dataclass(frozen=True)
class ProducerKernel(Kernel):
    ends_blocks: bool = False  # whether it heeds all the rest of its spec
    bias_is_a_pass: bool = False  # over the output, which a norm after it can save


@dataclass(kw_only=True)
class Pool(Producer):
    axes: tuple[Axis, ...]
    same: bool
    is_max: bool


@dataclass(kw_only=True)
class Mean(Producer):
    """Of each image."""

    keepdims: bool


@dataclass(kw_only=True)
class Gate(Producer):
    """x times one factor for each image and channel."""


@dataclass(kw_only=True)
class SampleNorm(Producer):
    """`activation(normalize(x + other) + residual)`, by each sample's own statistics."""

    gamma: Any  # or None
    beta: Any  # or None
    shape: tuple[int, ...]  # of those, which is how x's ends
    groups: int  # of the channels. With 0, each run of that shape is normalized.
    centered: bool
    epsilon: float
