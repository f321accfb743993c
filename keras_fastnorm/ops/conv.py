"""Convolutions of every kind with channels last. A dense layer is one with no axes."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from keras import layers, ops

from keras_fastnorm.compat import keras_api
from keras_fastnorm.graph.types import Node, Value
from keras_fastnorm.ops import activate, activations, moments, windows
from keras_fastnorm.ops.activate import Activate
from keras_fastnorm.ops.activations import LINEAR
from keras_fastnorm.ops.add import Add
from keras_fastnorm.ops.base import (
    Attributes,
    Launch,
    Op,
    Output,
    Pullback,
    Run,
    Upstream,
    plus,
    with_prologue,
)
from keras_fastnorm.ops.batch_norm import BatchNorm
from keras_fastnorm.ops.builder import Builder, Reader
from keras_fastnorm.ops.call import Call
from keras_fastnorm.ops.reshape import reshaped
from keras_fastnorm.ops.tensors import dtype_of, read
from keras_fastnorm.ops.windows import UNUSUAL, Axis, Window

NO_EPILOGUE = (None,) * 5
DEPTHWISE = tuple(windows.of_each_rank("DepthwiseConv{}D", "12"))
SEPARABLE = tuple(windows.of_each_rank("SeparableConv{}D", "12"))


@dataclass(frozen=True, kw_only=True)
class Conv(Op):
    """`activation(batch_norm(convolution(x, kernel) + bias) + residual)`.

    Inputs: x, the kernel and the bias; a frozen norm's mean, variance, gamma and beta; and the
    residual. All after the kernel may be None.
    """

    name = "conv"
    has_prologue = can_accumulate = True

    layout: str  # of the kernel: plain, depthwise, transposed or matrix, as in csrc/fastnorm.h
    axes: tuple[Axis, ...] = ()
    same: bool = False
    growth: tuple[int, ...] = ()  # if transposed: outputs = (inputs - 1) * stride + growth
    epsilon: float = 0.0
    tile: str = ""  # the bfloat16 microkernel that products may use; empty for float32
    gives_moments: bool = False  # whether y's mean and variance are its next outputs

    def outputs(self, shape: Any, *others: Any) -> tuple[Output, ...]:
        kernel, pairs = others[0].shape, zip(self.axes, shape[1:-1], strict=False)
        if self.layout == "matrix":
            y = (*shape[:-1], kernel[-1])
        elif self.layout == "transposed":
            sizes = [_grown(n, a.stride, g) for (a, n), g in zip(pairs, self.growth, strict=True)]
            y = (shape[0], *sizes, kernel[-2])
        else:
            filters = kernel[-1] * (kernel[-2] if self.layout == "depthwise" else 1)
            y = (shape[0], *[axis.outputs(n, self.same) for axis, n in pairs], filters)
        return (Output(y), *[Output(y[-1:])] * 2) if self.gives_moments else (Output(y),)

    def is_bare(self, inputs: Sequence[Any]) -> bool:
        """Whether it has no norm, residual or extra output. Only our kernels take those."""
        return not (self.gives_moments or self.accumulates or any(inputs[3:8]))

    def windows(self, x: Any, kernel: Any) -> tuple[Window, Window] | None:
        """The windows of a 2D one of known size with no dilation, groups or multiplier, or None."""
        if len(self.axes) != 2 or self.layout == "transposed":
            return None
        (rows, columns), (_, height, width, channels) = self.axes, x.shape
        simple = kernel.shape[3] == 1 if self.layout == "depthwise" else kernel.shape[2] == channels
        if not simple or rows.dilation + columns.dilation > 2:
            return None
        if not isinstance(height, int) or not isinstance(width, int):
            return None
        return rows.window(height, self.same), columns.window(width, self.same)

    def reference(self, x: Any, kernel: Any, bias: Any, *epilogue: Any) -> Sequence[Any]:
        kernel, bias = (w if w is None else read(w, dtype_of(x)) for w in (kernel, bias))
        z = self._product(x, kernel)
        z = z if bias is None else ops.add(z, bias)  # which TensorFlow fuses into the product
        if epilogue[0] is None:
            y = self.activation(plus(z, epilogue[-1]))
        else:
            (y,) = self._norm().reference(z, *epilogue)
        rank = len(y.shape)
        return (y, *moments.moments(y, rank, rank - 1)[:2]) if self.gives_moments else (y,)

    def attributes(self) -> Attributes:
        own = ("layout", self.layout), ("epsilon", self.epsilon), ("tile", self.tile)
        return *own, *windows.attributes(self.axes), *self.activation.attributes()

    def saved(self, inputs: Any, outputs: Any, needed: Sequence[bool]) -> Sequence[Any]:
        if inputs[3] is not None or not self.activation.output_gives_slope:
            return *inputs, outputs[0]
        y = None if self.activation == LINEAR else outputs[0]
        return inputs[0] if needed[1] or needed[2] else None, inputs[1], None, *NO_EPILOGUE, y

    def backward(self, run: Run, saved: Any, up: Upstream) -> Sequence[Any]:
        x, kernel, bias, *epilogue, y = saved
        dy, others, has_norm = up.dy, [], epilogue[0] is not None
        if has_norm or (y is not None and not self.activation.output_gives_slope):
            # No gradient was expected, so the convolution's raw output wasn't saved: recompute it.
            bare, addend = replace(self, activation=LINEAR), None if has_norm else epilogue[-1]
            y = run(bare.forward(x, kernel, bias, *NO_EPILOGUE[:4], addend), [dy])[0]
        if has_norm:
            kept = self._norm().saved([y, *epilogue], saved[-1:], up.needed)
            dy, *others = self._norm().backward(run, kept, up._replace(needed=up.needed[2:]))
        elif y is not None:
            (dy,) = Activate(activation=self.activation).backward(run, [y], up)
        dx, found = None, []
        if up.needed[1] or up.needed[2]:
            outputs = Output(tuple(kernel.shape)), *[Output((dy.shape[-1],))] * up.needed[2]
            found = run(with_prologue(self, "conv_weight_gradient", (x, dy), *outputs))
        if up.needed[0]:
            launch = Launch(self, "conv_input_gradient", (dy, kernel, up.skip), (Output(up.shape),))
            # Run after the weight gradient, or dx would race ahead and keep many dy tensors alive.
            (dx,) = run(launch, found[:1])
        return dx, *[*found, None, None][:2], *(others or [*NO_EPILOGUE[:4], dy])

    def conv_input_gradient(self, pullback: Pullback, shapes: Any, *inputs: Any) -> Any:
        dy, kernel, skip = inputs
        (dx,) = pullback(lambda x: self._product(x, kernel), [ops.zeros(shapes[0], "float32")], dy)
        return [plus(dx, skip)]

    def conv_weight_gradient(self, pullback: Pullback, shapes: Any, x: Any, dy: Any) -> Any:
        zeros = ops.zeros(shapes[0], "float32")
        (dkernel,) = pullback(functools.partial(self._product, x), [zeros], dy)
        return dkernel, ops.sum(dy, tuple(range(len(dy.shape) - 1)))

    def _norm(self) -> BatchNorm:
        return BatchNorm(axis=-1, epsilon=self.epsilon, training=False, activation=self.activation)

    def _product(self, x: Any, kernel: Any) -> Any:
        if self.layout == "matrix":
            return ops.matmul(x, kernel)
        _, strides, dilations, *_ = zip(*self.axes, strict=True)
        options = {"data_format": "channels_last", "dilation_rate": dilations}
        padding = "same" if self.same else "valid"
        if self.layout == "transposed":
            pairs = zip(self.axes, self.growth, strict=True)
            extra = tuple([n - (a.span % 2 if self.same else a.span) for a, n in pairs])
            usual = self.growth == _usual_growth(self.axes, self.same)
            return ops.conv_transpose(
                x, kernel, strides, padding, None if usual else extra, **options
            )
        zeros = [(0, 0), *[(axis.before, axis.after) for axis in self.axes], (0, 0)]
        x = ops.pad(x, zeros) if any([any(pair) for pair in zeros]) else x
        convolve = ops.depthwise_conv if self.layout == "depthwise" else ops.conv
        return convolve(x, kernel, strides, padding, **options)


def _grown(size: Any, stride: int, growth: int) -> Any:
    if size.__class__ is not str:
        return (size - 1) * stride + growth
    return size if stride == growth == 1 else f"({size}-1)*{stride}+{growth}"


def _usual_growth(axes: Sequence[Axis], same: bool) -> tuple[int, ...]:
    return tuple([axis.stride if same else max(axis.span, axis.stride) for axis in axes])


def _finish(builder: Builder, layer: Any, op: Conv, x: Value, kernel: Any) -> Value:
    bias = builder.weight(layer.bias) if layer.use_bias else None
    (y,) = builder.add(op, x, builder.weight(kernel), bias, *NO_EPILOGUE)
    return activate.after(builder, layer.activation, y)


def _read_conv(builder: Builder, layer: Any, x: Value) -> Value | str:
    # Keras, too, goes by the kernel and not by `kernel_size` or `groups`.
    separable, same = type(layer) in SEPARABLE, layer.padding == "same"
    kernel = layer.depthwise_kernel if separable else layer.kernel
    (*sizes, channels, filters), depthwise = kernel.shape, separable or type(layer) in DEPTHWISE
    axes = windows.axes_of(layer, sizes, x.shape)
    if isinstance(axes, str):
        return axes
    if layer.padding == "causal" and type(layer) is layers.Conv1D:
        axes = (axes[0]._replace(before=axes[0].dilation * (layer.kernel_size[0] - 1)),)
    elif layer.padding not in ("same", "valid"):
        return UNUSUAL
    if not isinstance(x.shape[-1], int):
        return "its channels are unknown while tracing"
    groups = 1 if depthwise else x.shape[-1] // channels
    if groups * channels != x.shape[-1] or filters % groups:
        return UNUSUAL
    if not windows.has_outputs(axes, x.shape, same):
        return "its kernel is larger than its input"
    op = Conv(layout="depthwise" if depthwise else "plain", axes=axes, same=same)
    if separable:
        (x,) = builder.add(op, x, builder.weight(kernel), None, *NO_EPILOGUE)
        op, kernel = Conv(layout="plain", axes=(Axis(),) * len(axes)), layer.pointwise_kernel
    return _finish(builder, layer, op, x, kernel)


def _read_transposed(builder: Builder, layer: Any, x: Value) -> Value | str:
    kernel, extra, same = layer.kernel, layer.output_padding, layer.padding == "same"
    axes = windows.axes_of(layer, tuple(kernel.shape)[:-2], x.shape)
    if isinstance(axes, str):
        return axes
    usual = layer.padding in ("same", "valid") and kernel.shape[-1] == x.shape[-1]
    if not usual or 0 in x.shape or not (extra is None or windows.are_sizes(extra, len(axes), 0)):
        return UNUSUAL
    growth = _usual_growth(axes, same)
    if extra is not None:
        pairs = zip(axes, extra, strict=True)
        growth = tuple([(axis.span % 2 if same else axis.span) + n for axis, n in pairs])
    # With other output sizes it is not the transpose of a convolution, and the backends differ.
    if any([axis.outputs(n, same) != 1 for axis, n in zip(axes, growth, strict=True)]):
        return UNUSUAL
    if keras_api.SHIFTS_TRANSPOSED and same:
        pairs = zip(axes, growth, strict=True)
        if any([axis.span < n or (axis.span - n) % 2 for axis, n in pairs]):
            return windows.UNEVEN
    op = Conv(layout="transposed", axes=axes, same=same, growth=growth)
    return _finish(builder, layer, op, x, kernel)


def is_depthwise(node: Node) -> bool:
    """Whether the node takes the depthwise kernel, which uses no matrix product."""
    op, (x, kernel, *_) = node.op, node.inputs
    by_groups = op.layout == "plain" and kernel.shape[-2] == 1 < x.shape[-1]
    return bool(len(op.axes) < 3 and (op.layout == "depthwise" or by_groups))


def _read_dense(builder: Builder, layer: Any, x: Value) -> Value | str:
    kernel = keras_api.stored_kernel(layer) if keras_api.lora_of(layer) else layer.kernel
    bias, rank = layer.bias, len(x.shape)
    count = _contracted(layer.equation, rank) if type(layer) is layers.EinsumDense else 1
    sizes = tuple(kernel.shape)
    if not 0 < count < rank or sizes[:count] != x.shape[-count:] or not all(sizes):
        return "no kernel for this equation"
    if bias is not None and tuple(bias.shape) != sizes[count:]:
        return "its bias broadcasts"
    inputs, filters = math.prod(list(sizes[:count])), math.prod(list(sizes[count:]))
    x = reshaped(builder, x, rank - count, inputs)
    bias = None if bias is None else reshaped(builder, builder.weight(bias), 0, filters)
    y = dense(builder, x, reshaped(builder, builder.weight(kernel), 0, inputs, filters), bias)
    if lora := keras_api.lora_of(layer):
        (y,) = builder.add(Add(strict=True), _low_rank(builder, x, *lora), y)
    if activations.from_function(layer.activation) is None:  # a softmax needs the true axes
        y = reshaped(builder, y, rank - count, *sizes[count:])
    y = activate.after(builder, layer.activation, y)
    return reshaped(builder, y, rank - count, *sizes[count:])


def dense(builder: Builder, x: Value, kernel: Value, bias: Value | None = None) -> Value:
    return builder.add(Conv(layout="matrix"), x, kernel, bias, *NO_EPILOGUE)[0]


def _low_rank(builder: Builder, x: Value, a: Any, b: Any, factor: float) -> Value:
    """LoRA as `(x @ a) @ b`. Keras' `x @ (kernel + a @ b)` needs a full kernel gradient."""
    kept, (rank, width) = len(x.shape) - 1, tuple(b.shape)
    count = math.prod(list(a.shape)) // x.shape[-1] // rank  # of heads, which each have an `a`
    y = dense(builder, x, reshaped(builder, builder.weight(a), 0, x.shape[-1], count * rank))
    y = reshaped(builder, y, kept, count, rank)
    if factor != 1:
        scale = Call(results=(Output(y.shape, y.dtype),))
        (y,) = builder.add(scale, builder.constant(functools.partial(ops.multiply, factor)), y)
    return reshaped(builder, dense(builder, y, builder.weight(b)), kept, count * width)


def _contracted(equation: str, rank: int) -> int:
    """How many axes an einsum contracts, if they are x's last and the kernel's first. Else 0."""
    x, kernel, y = equation.replace("->", ",").split(",")
    count = len([letter for letter in kernel if letter in x])
    letters = list(x.removeprefix("...") + kernel[count:])
    is_product = x.endswith(kernel[:count]) and y == x[: len(x) - count] + kernel[count:]
    has_rank = len(x) == rank or x.startswith("...")
    fits = is_product and has_rank and len(set(letters)) == len(letters)
    return count if fits and count < len(kernel) else 0


READERS: dict[type, Reader] = {
    **dict.fromkeys((*windows.of_each_rank("Conv{}D"), *DEPTHWISE, *SEPARABLE), _read_conv),
    **dict.fromkeys(windows.of_each_rank("Conv{}DTranspose"), _read_transposed),
    **dict.fromkeys((layers.Dense, layers.EinsumDense), _read_dense),
}
