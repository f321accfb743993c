"""The update of batch norms' moving statistics. The formula has no select and no conditional."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_fastnorm.ops.base import Op, Output, plus
from keras_fastnorm.ops.tensors import dtype_of, read

_SAME_WIDTH = {"float32": "int32", "float64": "int64"}


class Update(NamedTuple):
    layer: Any
    mean: Any
    variance: Any  # NaN for an empty batch
    bias: Any  # a cancelled bias that must be added to the mean, or None


@dataclass(frozen=True, kw_only=True)
class MovingAverage(Op):
    """Inputs: the four fields of each `Update` in turn. It has no outputs."""

    name = "moving_average"
    follows_dtype = False

    def outputs(self, shape: Any, *others: Any) -> tuple[Output, ...]:
        return ()

    def reference(self, *inputs: Any) -> Sequence[Any]:
        for each in updates(inputs):
            move(each)
        return ()


def updates(inputs: Sequence[Any]) -> list[Update]:
    return [Update(*inputs[start : start + 4]) for start in range(0, len(inputs), 4)]


def move(update: Update) -> None:
    """Updates the moving statistics, in each channel whose batch statistics are finite."""
    layer, mean, variance, bias = update
    bits = finite_bits(variance)
    for variable, batch in (
        (layer.moving_mean, plus(mean, bias)),
        (layer.moving_variance, variance),
    ):
        old = read(variable, dtype_of(batch))
        assign_where(bits, variable, old * layer.momentum + batch * (1.0 - layer.momentum), old)


def finite_bits(variance: Any) -> Any:
    """All ones for each channel whose statistics are finite, and zero for the others.

    The variance alone tells, since a mean that isn't finite makes the variance so too.
    """
    # Negated as a float: TensorFlow does a GPU's int32 arithmetic on the host.
    dtype = dtype_of(variance)
    return ops.cast(-ops.cast(ops.isfinite(variance), dtype), _SAME_WIDTH[dtype])


def assign_where(bits: Any, variable: keras.Variable, new: Any, old: Any) -> None:
    """Assigns `new` where `bits` are set, else `old`. It selects by bits, since NaN * 0 is NaN."""
    dtype = dtype_of(new)
    new, old = (ops.view(ops.stop_gradient(value), _SAME_WIDTH[dtype]) for value in (new, old))
    chosen = ops.bitwise_xor(old, ops.bitwise_and(ops.bitwise_xor(old, new), bits))
    variable.assign(ops.cast(ops.view(chosen, dtype), variable.dtype))
