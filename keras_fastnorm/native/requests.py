"""The native kernels as functions of tensors of any framework. A backend only runs a `Request`.

csrc/core/by_name.cc reads them.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from keras_fastnorm.ops.conv import Conv, Window
from keras_fastnorm.ops.epilogue import LINEAR, RELU, Activation
from keras_fastnorm.ops.tensors import dtype_of


class Output(NamedTuple):
    shape: tuple[int, ...]
    is_float32: bool = False  # else it has the first input's dtype


class Request(NamedTuple):
    op: Any  # has `numbers` and `text`
    name: str
    inputs: tuple[Any, ...]
    outputs: tuple[Output, ...]
    overwrites: tuple[tuple[int, int], ...] = ()  # an input, and the output that may take its place


@dataclass(frozen=True)
class Normalization:
    """Its `vectors` are mean, variance, gamma and beta, in float32."""

    axis: int
    epsilon: float
    activation: Activation
    batch_statistics: bool  # whether the gradient is to cover the mean's and variance's too

    @property
    def numbers(self) -> tuple[float, ...]:
        flags = self.batch_statistics, self.keeps_output
        return self.axis, self.epsilon, self.activation.parameter, *flags

    @property
    def text(self) -> str:
        return self.activation.name

    @property
    def keeps_output(self) -> bool:
        """In place of a residual: ReLU's output gives its slope, and the next layer keeps that."""
        return self.activation == RELU

    def kept(self, y: Any, *residual: Any) -> tuple[Any, ...]:
        """What `backward` needs besides x and the vectors."""
        if not residual or self.activation == LINEAR:
            return ()
        return (y,) if self.keeps_output else residual

    def moments(self, x: Any) -> Request:
        return Request(self, "moments", (x,), (Output((x.shape[self.axis],), True),) * 2)

    def forward(self, x: Any, vectors: Any, *residual: Any) -> Request:
        return Request(self, "norm", (x, *vectors, *residual), (Output(tuple(x.shape)),))

    def backward(self, x: Any, vectors: Any, dy: Any, *kept: Any) -> Request:
        """Gives dx, dgamma and dbeta; and with `kept`, the residual's gradient, else that is dy."""
        whole, vector = Output(tuple(x.shape)), Output((x.shape[self.axis],), True)
        outputs = (whole, vector, vector, *[whole] * len(kept))
        # With no activation, dy may be a residual's gradient too.
        overwrites = () if self.activation == LINEAR else ((5, 3 if kept else 0),)
        return Request(self, "norm_backward", (x, *vectors, dy, *kept), outputs, overwrites)


@dataclass(frozen=True)
class Convolution:
    """A depthwise one takes no bias."""

    rows: Window
    columns: Window
    depthwise: bool
    text = ""

    @property
    def numbers(self) -> tuple[float, ...]:
        return *self.rows, *self.columns, self.depthwise

    def forward(self, x: Any, weights: Any, *bias: Any) -> Request:
        filters = weights.shape[-2 if self.depthwise else -1]
        y = Output((x.shape[0], self.rows.outputs, self.columns.outputs, filters))
        return Request(self, "conv", (x, weights, *bias), (y,))

    def input_gradient(self, dy: Any, weights: Any) -> Request:
        dx = Output((dy.shape[0], self.rows.inputs, self.columns.inputs, weights.shape[-2]))
        return Request(self, "conv_input_gradient", (dy, weights), (dx,))

    def weight_gradient(self, x: Any, dy: Any) -> Request:
        """Gives that of the weights, and unless it is depthwise that of a bias."""
        filters = 1 if self.depthwise else dy.shape[-1]
        weights = Output((self.rows.kernel, self.columns.kernel, x.shape[-1], filters))
        bias = () if self.depthwise else (Output((filters,)),)
        return Request(self, "conv_weight_gradient", (x, dy), (weights, *bias))


def conv_obstacle(conv: Conv, isa: str, rival: str = "") -> str:
    """`rival` names a framework whose own convolutions are oneDNN's."""
    if (dtype := dtype_of(conv.x)) != "float32":
        return f"no kernel for {dtype}"
    return "" if conv.depthwise else dense_obstacle(conv, isa, rival)


def dense_obstacle(conv: Conv, isa: str, rival: str) -> str:
    # With other instruction sets a framework has other kernels, which ours were not timed against.
    if isa not in ("avx2", "avx512"):
        return "our kernels are for AVX2 and AVX-512"
    # We copy each input once for every tap, and that takes enough arithmetic to pay for it.
    size, strided = tuple(conv.kernel.shape[:2]), max(conv.rows.stride, conv.columns.stride) > 1
    few_filters = conv.kernel.shape[3] < 16 and size != (1, 1)
    many_copies = isa == "avx512" and not strided and size not in ((1, 1), (3, 3))
    slower = rival and (few_filters or many_copies)
    return f"{rival}'s kernels are faster for this shape" if slower else ""
