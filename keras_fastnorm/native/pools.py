"""The requests of pools, and of the mean and the gate of a squeeze-and-excite block."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from keras import ops

from keras_fastnorm.native.requests import Binding, Output, Request, Run, Upstream, reader
from keras_fastnorm.ops.producer import Gate, Mean, Pool, Produced
from keras_fastnorm.ops.recipe import Recipe, Steps
from keras_fastnorm.ops.tensors import sizes_of
from keras_fastnorm.ops.windows import Axis

MOST_TAPS = 256  # a byte tells which one was the maximum


def axes_numbers(axes: Sequence[Axis]) -> tuple[int, ...]:
    return tuple(n for axis in (*axes, *[Axis()] * (3 - len(axes))) for n in axis)


@dataclass(frozen=True)
class Pooling:
    axes: tuple[Axis, ...]
    same: bool
    is_max: bool
    name, text = "pool", ""

    @property
    def numbers(self) -> tuple[float, ...]:
        return *axes_numbers(self.axes), 0

    def forward(self, *operands: Any) -> Request:
        count, *sizes, channels = sizes_of(operands[0])
        sizes = [axis.outputs(n, self.same) for axis, n in zip(self.axes, sizes, strict=True)]
        y = Output((count, *sizes, channels))
        return reader(self, self.name, operands, y, *[Output(y.shape, "uint8")] * self.is_max)

    def keep(self, operands: Any, outputs: Any, needed: Sequence[bool]) -> Sequence[Any]:
        return None, outputs[1] if self.is_max else None

    def backward(self, run: Run, kept: Any, up: Upstream) -> Sequence[Any]:
        return run(Request(self, "pool_backward", (up.dy, kept[1], up.skip), (Output(up.shape),)))


@dataclass(frozen=True)
class Averaging:
    name, text, numbers = "mean", "", ()

    def forward(self, *operands: Any) -> Request:
        sizes = sizes_of(operands[0])
        return reader(self, self.name, operands, Output((sizes[0], sizes[-1])))

    def keep(self, operands: Any, outputs: Any, needed: Sequence[bool]) -> Sequence[Any]:
        return (None,)

    def backward(self, run: Run, kept: Any, up: Upstream) -> Sequence[Any]:
        return run(Request(self, "mean_backward", (up.dy, up.skip), (Output(up.shape),)))


@dataclass(frozen=True)
class Gating:
    """Of x and the gate."""

    name, text, numbers = "gate", "", ()

    def forward(self, *operands: Any) -> Request:
        return reader(self, self.name, operands, Output(sizes_of(operands[0])))

    def keep(self, operands: Any, outputs: Any, needed: Sequence[bool]) -> Sequence[Any]:
        return tuple(operands)

    def backward(self, run: Run, kept: Any, up: Upstream) -> Sequence[Any]:
        outputs = Output(up.shape), Output((up.shape[0], up.shape[-1]))
        return run(reader(self, "gate_backward", (*kept, up.dy), *outputs))


def pool(binding: Binding, spec: Pool) -> Produced:
    function = Pooling(spec.axes, spec.same, spec.is_max)
    outputs, passed = binding.call(function, [spec.x], spec.recipe, spec.passes_on)
    return Produced(outputs[0], passed)


def mean(binding: Binding, spec: Mean) -> Produced:
    (y,), passed = binding.call(Averaging(), [spec.x], spec.recipe, spec.passes_on)
    ones = [1] * (len(spec.x.shape) - 2)
    return Produced(ops.reshape(y, (-1, *ones, y.shape[-1])) if spec.keepdims else y, passed)


def gate(binding: Binding, spec: Gate) -> Produced:
    factors, recipe = ops.reshape(spec.other, (-1, spec.x.shape[-1])), spec.recipe
    if recipe is not None and (recipe.gate is not None or recipe.residual is not None):
        recipe = None
    (y,), _ = binding.call(Gating(), [spec.x, factors], recipe)
    return Produced(y, recipe=(recipe or Recipe(Steps(), spec.x))._replace(gate=factors))
