"""Dropout with the framework's own mask, which our kernels make from its seed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from keras import ops

from keras_fastnorm.ops.base import Attributes, Launch, Op, Output, Pullback, Run, Upstream, plus
from keras_fastnorm.ops.tensors import Shape, sizes_of


class Generator(NamedTuple):
    """How a framework draws a mask. Its state is a seed, or else a bit for each element."""

    name: str  # as in csrc/fastnorm.h
    draw: Callable[[Any, Shape], Any]  # gives the state for one call of a `Dropout` layer
    keeps: Callable[[Any, float, Shape], Any]  # gives the mask, from a state and a rate

    def __str__(self) -> str:
        return self.name


class Noise(NamedTuple):
    generator: Generator
    rate: float

    def applied(self, x: Any, state: Any) -> Any:
        mask = self.generator.keeps(state, self.rate, sizes_of(x))
        return ops.where(mask, x * (1 / (1 - self.rate)), ops.zeros_like(x))

    def attributes(self) -> Attributes:
        return ("generator", self.generator.name), ("rate", self.rate), ("keep", 1 - self.rate)

    def __str__(self) -> str:
        return f"{self.generator}({self.rate:g})"


@dataclass(frozen=True, kw_only=True)
class Draw(Op):
    """Input: a `Dropout` layer's call. Returns its mask's state, and advances the layer's seed."""

    name = "draw"

    generator: Generator
    shape: Shape

    def reference(self, call: Any) -> Sequence[Any]:
        return [self.generator.draw(call.args[0], self.shape)]


@dataclass(frozen=True, kw_only=True)
class Dropout(Op):
    """`dropout(x) + residual`. Inputs: x, the generator's state, and the residual or None."""

    name = "dropout"
    has_prologue = True

    noise: Noise

    def reference(self, x: Any, state: Any, residual: Any) -> Sequence[Any]:
        return [plus(self.noise.applied(x, state), residual)]

    def attributes(self) -> Attributes:
        return self.noise.attributes()

    def saved(self, inputs: Any, outputs: Any, needed: Sequence[bool]) -> Sequence[Any]:
        return None, inputs[1]

    def backward(self, run: Run, saved: Any, up: Upstream) -> Sequence[Any]:
        (dx,) = run(Launch(self, "dropout_backward", (up.dy, saved[1]), (Output(up.shape),)))
        return dx, None, up.dy

    def dropout_backward(self, pullback: Pullback, shapes: Any, dy: Any, state: Any) -> Any:
        return [self.noise.applied(dy, state)]
