"""Max and average pooling, with channels last."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from keras import ops

from keras_fastnorm.compat import keras_api
from keras_fastnorm.graph.types import Value
from keras_fastnorm.ops import windows
from keras_fastnorm.ops.base import Attributes, Launch, Op, Output, Pullback, Run, Upstream, plus
from keras_fastnorm.ops.builder import Builder, Reader
from keras_fastnorm.ops.tensors import dtype_of, sizes_of
from keras_fastnorm.ops.windows import Axis


@dataclass(frozen=True, kw_only=True)
class Pool(Op):
    """A max pool also outputs each maximum's index in its window, which is all backward needs."""

    name = "pool"
    has_prologue = can_accumulate = True

    axes: tuple[Axis, ...]
    same: bool
    is_max: bool

    def outputs(self, shape: Any, *others: Any) -> tuple[Output, ...]:
        sizes = [a.outputs(n, self.same) for a, n in zip(self.axes, shape[1:-1], strict=True)]
        y = Output((shape[0], *sizes, shape[-1]))
        return (y, Output(y.shape, "uint8")) if self.is_max else (y,)

    def reference(self, x: Any) -> Sequence[Any]:
        if not self.is_max:
            return [self._pooled(x, None)]
        taps = ops.stop_gradient(self._taps(x, -math.inf))
        # Not `argmax` of the values: on a CPU it perturbs zeros, and may miss a NaN.
        best = ops.logical_or(ops.isnan(taps), ops.equal(taps, ops.max(taps, 0)))
        choices = ops.cast(ops.argmax(ops.cast(best, "int32"), 0), "uint8")
        return self._pooled(x, choices), choices

    def attributes(self) -> Attributes:
        return windows.attributes(self.axes)

    def saved(self, inputs: Any, outputs: Any, needed: Sequence[bool]) -> Sequence[Any]:
        return None, outputs[1] if self.is_max else None

    def backward(self, run: Run, saved: Any, up: Upstream) -> Sequence[Any]:
        return run(Launch(self, "pool_backward", (up.dy, saved[1], up.skip), (Output(up.shape),)))

    def pool_backward(self, pullback: Pullback, shapes: Any, *inputs: Any) -> Any:
        dy, choices, skip = inputs
        (dx,) = pullback(lambda x: self._pooled(x, choices), [ops.zeros(shapes[0], "float32")], dy)
        return [plus(dx, skip)]

    def _taps(self, x: Any, beyond: float, zero: float = 0.0) -> Any:
        """Each output's window, along a new first axis. `beyond` fills the "same" padding."""
        sizes = sizes_of(x)[1:-1]
        outputs = self.outputs(sizes_of(x))[0].shape[1:-1]
        zeros = [(axis.before, axis.after) for axis in self.axes]
        padding = [a.padding(*ends) for a, *ends in zip(self.axes, sizes, outputs, strict=True)]
        for widths, value in ((zeros, zero), (padding, beyond)):
            x = ops.pad(x, [(0, 0), *widths, (0, 0)], constant_values=value)
        slices = (
            [slice(tap, tap + (n - 1) * a.stride + 1, a.stride) for tap in range(a.kernel)]
            for a, n in zip(self.axes, outputs, strict=True)
        )
        return ops.stack([x[(slice(None), *index)] for index in itertools.product(*slices)])

    def _pooled(self, x: Any, choices: Any) -> Any:
        """The window's element at each of `choices`, or with None its average. Linear in x."""
        taps = self._taps(x, 0.0)
        if choices is None:
            return ops.sum(taps, 0) / ops.sum(
                self._taps(ops.ones_like(x[:1, ..., :1]), 0.0, 1.0), 0
            )
        numbers = ops.reshape(ops.arange(taps.shape[0], dtype="int32"), (-1, *[1] * len(x.shape)))
        chosen = ops.equal(numbers, ops.cast(choices, "int32"))
        return ops.sum(ops.where(chosen, taps, ops.zeros((), dtype_of(x))), 0)


def _read(builder: Builder, layer: Any, x: Value) -> Value | str:
    axes, same = windows.axes_of(layer, layer.pool_size, x.shape), layer.padding == "same"
    if isinstance(axes, str):
        return axes
    if layer.padding not in ("same", "valid") or layer.pool_mode not in ("max", "average"):
        return windows.UNUSUAL
    if not isinstance(x.shape[-1], int):
        return "its channels are unknown while tracing"
    if not windows.has_outputs(axes, x.shape, same):
        return "its window is larger than its input"
    if keras_api.AVERAGES_PADDING and same and layer.pool_mode == "average":
        for axis, size in zip(axes, x.shape[1:-1], strict=True):
            if isinstance(size, str) or len(set(axis.padding(size, axis.outputs(size, True)))) > 1:
                return windows.UNEVEN
    return builder.add(Pool(axes=axes, same=same, is_max=layer.pool_mode == "max"), x)[0]


READERS: dict[type, Reader] = dict.fromkeys(
    windows.of_each_rank("MaxPooling{}D") + windows.of_each_rank("AveragePooling{}D"), _read
)
