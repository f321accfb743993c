"""The geometry of convolutions and pools. A size may be a number, a symbol or a scalar tensor."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras

UNUSUAL = "it has unusual settings"
UNEVEN = "this release of Keras has its own way to pad unevenly"
SMALL_MAP = "a map smaller than its kernel"
_ATTRIBUTES = ("sizes", "strides", "dilations", "before", "after")


def _positive_part(size: Any) -> Any:
    return max(size, 0) if isinstance(size, int) else (size + abs(size)) // 2


class Axis(NamedTuple):
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0  # explicit zero padding, as from a ZeroPadding layer
    after: int = 0

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    def outputs(self, inputs: Any, same: bool) -> Any:
        offset = self.before + self.after - (0 if same else (self.kernel - 1) * self.dilation)
        if inputs.__class__ is not str:
            return (inputs + offset - 1) // self.stride + 1
        return f"({inputs}{offset:+})/{self.stride}" if offset or self.stride > 1 else inputs

    def padding(self, inputs: Any, outputs: Any) -> tuple[Any, Any]:
        """The padding that `outputs` outputs need at each end, beyond `before` and `after`."""
        reach = (outputs - 1) * self.stride + self.span
        lacking = _positive_part(reach - inputs - self.before - self.after)
        return lacking // 2, lacking - lacking // 2

    def window(self, inputs: int, same: bool) -> "Window":
        outputs = self.outputs(inputs, same)
        before = self.before + self.padding(inputs, outputs)[0]
        return Window(inputs, outputs, self.kernel, self.stride, before)


class Window(NamedTuple):
    """With no dilation: output i reads inputs i * stride - before + [0, kernel), if they exist."""

    inputs: int
    outputs: int
    kernel: int
    stride: int
    before: int

    @property
    def after(self) -> int:
        """How many padding zeros the last output reads past the input's end."""
        return max((self.outputs - 1) * self.stride + self.kernel - self.before - self.inputs, 0)

    @property
    def is_symmetric(self) -> bool:
        """Whether `before` zeros on both sides give the same outputs."""
        return (self.inputs + 2 * self.before - self.kernel) // self.stride + 1 == self.outputs


def attributes(axes: Sequence[Axis]) -> tuple[tuple[str, Any], ...]:
    columns = zip(*axes, strict=True) if axes else [()] * 5
    return tuple(zip(_ATTRIBUTES, columns, strict=True))


def are_sizes(value: Any, count: int, least: int) -> bool:
    sized = isinstance(value, tuple | list) and len(value) == count
    return sized and all([isinstance(n, int) and n >= least for n in value])


def axes_of(layer: Any, sizes: Any, shape: tuple[Any, ...]) -> tuple[Axis, ...] | str:
    """The `Axis` tuple of a convolution or a pool with a window of `sizes`, or why it has none."""
    if layer.data_format != "channels_last":
        return "no kernel for channels first"
    count, settings = len(shape) - 2, (layer.strides, getattr(layer, "dilation_rate", 1))
    columns = [sizes, *[(n,) * count if isinstance(n, int) else n for n in settings]]
    if not all([are_sizes(column, count, 1) for column in columns]):
        return UNUSUAL
    return tuple([Axis(*numbers) for numbers in zip(*columns, strict=True)])


def has_outputs(axes: Sequence[Axis], shape: tuple[Any, ...], same: bool) -> bool:
    pairs = zip(axes, shape[1:-1], strict=True)
    return all([isinstance(n, str) or (n > 0 and a.outputs(n, same) > 0) for a, n in pairs])


def of_each_rank(name: str, ranks: str = "123") -> list[type]:
    """Keras' layer classes for a pattern such as "Conv{}D", one for each rank."""
    return [getattr(keras.layers, name.format(rank)) for rank in ranks]
