"""A convolution's geometry, as the native ops take it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

_AXES = ("row", "column")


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


def to_attributes(windows: Sequence[Window]) -> dict[str, int]:
    pairs = zip(_AXES, windows, strict=True)
    return {f"{axis}_{name}": n for axis, own in pairs for name, n in own._asdict().items()}


def from_attributes(op: Any) -> list[Window]:
    return [Window(*(op.get_attr(f"{axis}_{name}") for name in Window._fields)) for axis in _AXES]
