"""What a norm's kernels are given, and what they give back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import keras

from keras_fastnorm.ops.epilogue import Epilogue
from keras_fastnorm.ops.kernels import Context, Kernel
from keras_fastnorm.ops.recipe import Recipe, Steps
from keras_fastnorm.ops.tensors import dtype_of, is_number, read


class Backlog(Protocol):
    """Updates of moving statistics that kernels have put off, to do them all at once."""

    def holds(self, moving_mean: keras.Variable) -> bool: ...

    def settle(self) -> None: ...


@dataclass
class Norm:
    """`epilogue(normalize(x + bias))`, and in training one update of the moving statistics."""

    x: Any
    gamma: Any  # or None
    beta: Any  # or None
    moving_mean: keras.Variable
    moving_variance: keras.Variable
    rank: int
    axis: int  # not negative
    epsilon: Any  # this and the momentum may be variables
    momentum: Any
    output_dtype: str
    called_for_training: bool
    batch_statistics: bool  # false for a frozen norm, even in training
    mask: Any
    synchronized: bool
    renorm: Any  # the layer whose corrections apply, or None
    epilogue: Epilogue
    bias: Any = None  # a tensor that the convolution before it left out
    backlog: Any = None  # the backend's `Backlog`, if the moving statistics can wait
    moments: Any = None  # x's mean and variance, if the convolution before it took them

    @property
    def channels(self) -> int:
        return int(
            self.x.shape[self.axis] if self.moving_mean is None else self.moving_mean.shape[0]
        )

    def affine(self, dtype: str) -> tuple[Any, Any]:
        """Gamma and beta as tensors, with ones and zeros for those that are left out."""
        shape = (self.channels,)
        gamma = keras.ops.ones(shape, dtype) if self.gamma is None else read(self.gamma, dtype)
        beta = keras.ops.zeros(shape, dtype) if self.beta is None else read(self.beta, dtype)
        return gamma, beta

    def moving(self, dtype: str) -> tuple[Any, Any]:
        return read(self.moving_mean, dtype), read(self.moving_variance, dtype)

    def recipe(self, vectors: Sequence[Any], own_statistics: bool) -> Recipe | None:
        """From its mean, variance, gamma and beta."""
        if self.axis != self.rank - 1 or (
            self.epilogue.may_broadcast and not self.epilogue.one_batch
        ):
            return None
        steps = Steps(float(self.epsilon), self.epilogue.activation, own_statistics)
        return Recipe(steps, self.x, *vectors)._replace(residual=self.epilogue.residual)


class Normalized(NamedTuple):
    y: Any
    saved: Any = None  # what the kernel's `extend` needs
    recipe: Recipe | None = None


@dataclass(frozen=True)
class NormKernel(Kernel):
    # (norm, saved, y) gives what y would be with the norm's epilogue, which is one step longer.
    # It leaves the moving statistics alone.
    extend: Callable[[Norm, Any, Any], Normalized] | None = None


def fused_obstacle(norm: Norm, context: Context) -> str:
    """What only the reference can do, or an empty string."""
    dtype = dtype_of(norm.x)
    if norm.renorm is not None:
        return "renorm"
    if dtype != norm.output_dtype:
        return f"no kernel from {dtype} to {norm.output_dtype}"
    if dtype not in ("float32", "float16", "bfloat16"):
        return f"no kernel for {dtype}"
    if norm.batch_statistics and norm.mask is not None:
        return "a mask"
    return "" if is_number(norm.epsilon) else "its epsilon is not a number"


def replicas_obstacle(norm: Norm, context: Context) -> str:
    """The same, for a kernel that sees one replica alone."""
    synchronized = norm.batch_statistics and norm.synchronized
    return fused_obstacle(norm, context) or ("synchronized across replicas" if synchronized else "")
