"""The requests of convolutions and dense layers, and where they are worth making."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from keras import ops

from keras_fastnorm.native.norms import Activating, Normalization
from keras_fastnorm.native.pools import axes_numbers
from keras_fastnorm.native.requests import Binding, Output, Request, Run, Upstream, reader
from keras_fastnorm.ops.conv import Conv, Layout
from keras_fastnorm.ops.epilogue import LINEAR, Activation
from keras_fastnorm.ops.producer import Produced
from keras_fastnorm.ops.recipe import Recipe, Steps
from keras_fastnorm.ops.tensors import dtype_of, is_dense, read, sizes_of, static_shape
from keras_fastnorm.ops.windows import Axis

_NO_NORM = (None,) * 4
_NO_ENDING = (*_NO_NORM, None)


@dataclass(frozen=True)
class Convolution:
    """Of x, the weights and a bias; then a frozen norm's four vectors, and what is added."""

    layout: Layout
    axes: tuple[Axis, ...] = ()
    same: bool = False
    growth: tuple[int, ...] = ()
    epsilon: float = 0.0
    activation: Activation = LINEAR
    measures: bool = False  # whether it also gives y's moments
    name = "conv"

    @property
    def numbers(self) -> tuple[float, ...]:
        return *axes_numbers(self.axes), int(self.layout), self.epsilon, self.activation.parameter

    @property
    def text(self) -> str:
        return self.activation.name

    def output_shape(self, x: Sequence[Any], weights: Sequence[int]) -> tuple[Any, ...]:
        if self.layout is Layout.MATRIX:
            return *x[:-1], weights[-1]
        pairs = zip(self.axes, x[1:-1], strict=True)
        if self.layout is Layout.TRANSPOSED:
            sizes = [(n - 1) * a.stride + g for (a, n), g in zip(pairs, self.growth, strict=True)]
            return x[0], *sizes, weights[-2]
        filters = weights[-1] * (weights[-2] if self.layout is Layout.DEPTHWISE else 1)
        return x[0], *(axis.outputs(n, self.same) for axis, n in pairs), filters

    def forward(self, *operands: Any) -> Request:
        y = Output(self.output_shape(sizes_of(operands[0]), operands[1].shape))
        return reader(self, self.name, operands, y, *[Output(y.shape[-1:])] * 2 * self.measures)

    def keep(self, operands: Any, outputs: Any, needed: Sequence[bool]) -> Sequence[Any]:
        if operands[3] is not None or not self.activation.tells_slope:
            return *operands, outputs[0]
        y = None if self.activation == LINEAR else outputs[0]
        return operands[0] if any(needed[1:3]) else None, operands[1], None, *_NO_ENDING, y

    def backward(self, run: Run, kept: Any, up: Upstream) -> Sequence[Any]:
        x, weights, bias, *ending, y = kept
        bare, dy, others = Convolution(self.layout, self.axes, self.same, self.growth), up.dy, []
        addend = ending[-1] if ending[0] is None else None
        if ending[0] is not None or not self.activation.tells_slope:
            # No gradient was expected, so the product itself was not kept.
            (y,) = run(bare.forward(x, weights, bias, *_NO_NORM, addend), [dy])
        if ending[0] is not None:
            norm = Normalization(-1, self.epsilon, self.activation, False)
            saved = norm.keep([y, *ending], kept[-1:], up.needed)
            dy, *others = norm.backward(run, saved, up._replace(needed=up.needed[2:]))
        elif y is not None:
            (dy,) = run(Activating(self.activation).gradient(y, dy))
        found: list[Any] = []
        if any(up.needed[1:3]):
            outputs = Output(tuple(weights.shape)), *[Output((dy.shape[-1],))] * up.needed[2]
            found = run(reader(bare, "conv_weight_gradient", (x, dy), *outputs))
        dx = None
        if up.needed[0]:
            inputs, output = (dy, weights, up.skip), Output(up.shape)
            # If it did not wait, it would run ahead and leave many a dy waiting.
            (dx,) = run(Request(bare, "conv_input_gradient", inputs, (output,)), found[:1])
        return dx, *[*found, None, None][:2], *(others or [*_NO_NORM, dy])


def _as_a_matrix(binding: Binding, conv: Conv) -> Produced:
    """For a dense layer with several axes on a side."""
    count, sizes = conv.contracted, tuple(conv.kernel.shape)
    leading, inputs = sizes_of((conv.recipe or conv).x)[:-count], math.prod(sizes[:count])
    kernel, *bias = conv.parameters()
    flat = replace(
        conv, kernel=ops.reshape(kernel, (inputs, -1)), contracted=1, measures=False, ending=None
    )
    flat.bias = ops.reshape(bias[0], (-1,)) if bias else None
    if count > 1:
        flat.x, flat.recipe, flat.passes_on = ops.reshape(conv.x, (*leading, inputs)), None, False
    made = convolve(binding, flat)
    return Produced(ops.reshape(made.y, (*leading, *sizes[count:])), made.passed)


def convolve(binding: Binding, conv: Conv) -> Produced:
    if conv.layout is Layout.MATRIX and len(conv.kernel.shape) > 2:
        return _as_a_matrix(binding, conv)
    weights, bias = (w if w is None else read(w, "float32") for w in (conv.kernel, conv.bias))
    function = Convolution(conv.layout, conv.axes, conv.same, conv.growth)
    x, recipe, passes_on, passed = conv.x, conv.recipe, conv.passes_on, None
    if conv.pointwise is not None:
        (x,), passed = binding.call(function, (x, weights, None, *_NO_ENDING), recipe, passes_on)
        function = Convolution(Layout.PLAIN, (Axis(),) * len(conv.axes))
        weights, recipe, passes_on = read(conv.pointwise, "float32"), None, False
    operands = (x, weights, bias, *_NO_ENDING)
    if (ending := _ending(binding, conv, function, operands)) is not None:
        assert conv.ending is not None
        function = replace(
            function, epsilon=conv.ending.steps.epsilon, activation=conv.ending.steps.activation
        )
        return Produced(
            binding.call(function, (x, weights, bias, *ending), recipe)[0][0], ended=True
        )
    inside = conv.activation.tells_slope or not _learns(binding, conv, operands)
    if joined := _gains_by_parts(conv):
        operands, recipe = _for_the_last_part(binding, conv, function, weights, bias)
    if inside:
        function = replace(function, activation=conv.activation, measures=conv.measures)
    (y, *moments), own = binding.call(function, operands, recipe, passes_on)
    passed = own if passed is None else passed
    if inside:
        return Produced(y, passed, None, moments or None, joined=joined)
    (activated,), _ = binding.call(Activating(conv.activation), [y])
    return Produced(activated, passed, Recipe(Steps(activation=conv.activation), y), joined=joined)


def _gains_by_parts(conv: Conv) -> bool:
    """Each further part costs a pass over the output, and together they save one over x."""
    *_, channels, filters = conv.kernel.shape
    whole = conv.layout is Layout.PLAIN and channels == conv.x.shape[-1]
    plain = all(
        ops.is_tensor(x) and is_dense(x) and dtype_of(x) == "float32" for x, _ in conv.parts
    )
    return whole and plain and 0 < (len(conv.parts) - 1) * filters <= channels


def _for_the_last_part(
    binding: Binding, conv: Conv, function: Convolution, weights: Any, bias: Any
) -> tuple[tuple[Any, ...], Recipe | None]:
    """Convolves the other parts, each onto the sum so far. Then x itself is never made."""
    *others, last = conv.parts
    shares = ops.split(weights, list(itertools.accumulate(x.shape[-1] for x, _ in others)), -2)
    total = None
    for (x, recipe), share in zip(others, shares, strict=False):
        (total,), _ = binding.call(function, (x, share, None, *_NO_NORM, total), recipe)
    return (last.x, shares[-1], bias, *_NO_NORM, total), last.recipe


def _learns(binding: Binding, conv: Conv, tensors: Sequence[Any]) -> bool:
    return not conv.frozen and binding.differentiates(tensors)


def _ending(binding: Binding, conv: Conv, function: Convolution, operands: Any) -> list[Any] | None:
    """The operands of the norm after it, if that can run inside."""
    if conv.ending is None or _learns(binding, conv, [*operands, conv.residual]):
        return None
    x, weights = operands[:2]
    sizes = tuple(x.shape)
    if conv.residual is not None and (
        None in sizes[1:]
        or static_shape(conv.residual) != function.output_shape(sizes, weights.shape)
    ):
        return None
    mean, variance, gamma, beta = (
        v if v is None else read(v, "float32") for v in conv.ending.vectors
    )
    vectors = [mean, variance, ops.ones_like(mean) if gamma is None else gamma]
    vectors.append(ops.zeros_like(mean) if beta is None else beta)
    return None if _learns(binding, conv, vectors) else [*vectors, conv.residual]


def conv_obstacle(conv: Conv, isa: str, rival: str) -> str:
    """`rival` names a framework whose own convolutions are oneDNN's."""
    if any(a.stride > 1 for a in conv.axes) and any(a.dilation > 1 for a in conv.axes):
        return "no kernel for a stride with a dilation"
    flat = len(conv.axes) < 3
    depthwise = flat and (conv.depthwise or conv.kernel.shape[-2] == 1 < conv.x.shape[-1])
    if depthwise and conv.pointwise is None and conv.layout in (Layout.PLAIN, Layout.DEPTHWISE):
        return ""
    return dense_obstacle(conv, isa, rival)


def dense_obstacle(conv: Conv, isa: str, rival: str) -> str:
    # With other instruction sets a framework has other kernels, which ours were not timed against.
    if isa not in ("avx2", "avx512"):
        return "our kernels are for AVX2 and AVX-512"
    if conv.layout is Layout.MATRIX:
        # We copy the weights in each call, and that takes enough rows to pay for it.
        rows = math.prod([size or 1 for size in conv.x.shape[: -conv.contracted]])
        return "the framework's product is faster for so few rows" if rows < 96 else ""
    *size, channels, filters = (conv.kernel if conv.pointwise is None else conv.pointwise).shape
    if conv.layout is Layout.TRANSPOSED:
        return ""
    # We copy each input once for every tap, and that takes enough arithmetic to pay for it.
    groups = conv.x.shape[-1] // channels if conv.pointwise is None else 1
    slower = rival and filters // groups < 16 and math.prod(size) > 1
    return f"{rival}'s kernels are faster for this shape" if slower else ""
