"""The moving statistics' update in plain ops, with no select and no conditional."""

from typing import Any

import keras
from keras import ops

from keras_fastnorm.ops.norm import Norm
from keras_fastnorm.ops.tensors import dtype_of, read

_SAME_WIDTH = {"float32": "int32", "float64": "int64"}


def finite_bits(variance: Any) -> Any:
    """All ones for each channel whose statistics are finite, and zero for the others.

    A mean that isn't finite always spoils its variance.
    """
    # Negated as a float: TensorFlow does a GPU's int32 arithmetic on the host.
    dtype = dtype_of(variance)
    return ops.cast(-ops.cast(ops.isfinite(variance), dtype), _SAME_WIDTH[dtype])


def assign_where(bits: Any, variable: keras.Variable, new: Any, old: Any) -> None:
    """Assigns `new` where `bits` are set and `old` elsewhere. Arithmetic can't: NaN * 0 is NaN."""
    dtype = dtype_of(new)
    new, old = (ops.view(ops.stop_gradient(value), _SAME_WIDTH[dtype]) for value in (new, old))
    chosen = ops.bitwise_xor(old, ops.bitwise_and(ops.bitwise_xor(old, new), bits))
    variable.assign(ops.cast(ops.view(chosen, dtype), variable.dtype))


def update(norm: Norm, mean: Any, variance: Any) -> None:
    """Moves each channel whose statistics are finite. An empty batch's variance must be NaN."""
    bits = finite_bits(variance)
    for variable, batch in ((norm.moving_mean, mean), (norm.moving_variance, variance)):
        old = read(variable, dtype_of(batch))
        assign_where(bits, variable, old * norm.momentum + batch * (1.0 - norm.momentum), old)
