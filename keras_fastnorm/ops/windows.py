"""The geometry of convolutions and pools. A size may be a number, or a tensor while tracing."""

from typing import Any, NamedTuple


def _positive_part(size: Any) -> Any:
    return max(size, 0) if isinstance(size, int) else (size + abs(size)) // 2


class Axis(NamedTuple):
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0  # zeros that the input is given first
    after: int = 0

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    def outputs(self, inputs: Any, same: bool) -> Any:
        return (inputs + self.before + self.after - (1 if same else self.span)) // self.stride + 1

    def padding(self, inputs: Any, outputs: Any) -> tuple[Any, Any]:
        """What so many outputs need besides the zeros."""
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
        """The zeros that the last output reads."""
        return max((self.outputs - 1) * self.stride + self.kernel - self.before - self.inputs, 0)

    @property
    def is_symmetric(self) -> bool:
        """Whether `before` zeros on both sides give the same outputs."""
        return (self.inputs + 2 * self.before - self.kernel) // self.stride + 1 == self.outputs
