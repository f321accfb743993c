"""What each native kernel computes, in plain ops that can be differentiated to any order."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from keras import ops

from keras_fastnorm.native.convolutions import Convolution
from keras_fastnorm.native.norms import Activating, Normalization, SampleNormalization
from keras_fastnorm.native.pools import Pooling
from keras_fastnorm.native.requests import Request
from keras_fastnorm.ops import norm_moments
from keras_fastnorm.ops.conv import Layout
from keras_fastnorm.ops.epilogue import LINEAR
from keras_fastnorm.ops.recipe import Recipe
from keras_fastnorm.ops.tensors import dtype_of, read, sizes_of

# (function, its arguments, its result's gradient) gives the arguments' gradients.
Pullback = Callable[[Callable[..., Any], Sequence[Any], Any], Sequence[Any]]


def run(pullback: Pullback, request: Request, after: Sequence[Any] = ()) -> list[Any]:
    """With the first argument bound, it is a `Run`."""
    x, *others = request.operands
    x = _made(request.recipe) if request.steps else x
    if request.name in _FORWARD:
        outputs = _FORWARD[request.name](request.op, x, *others)
    else:
        shapes = [output.shape for output in request.outputs]
        outputs = _BACKWARD[request.name](pullback, shapes, request.op, x, *others)
    return list(outputs)[: len(request.outputs)]


def _plus(x: Any, other: Any) -> Any:
    return x if other is None else x + other


def _made(recipe: Recipe) -> Any:
    x, (epsilon, activation, batch_statistics) = recipe.x, recipe.steps
    if recipe.mean is not None:
        norm = Normalization(-1, epsilon, activation, batch_statistics)
        (x,) = _norm(norm, x, *recipe.vectors, recipe.residual)
    else:
        x = activation(_plus(x, recipe.residual))
    return x if recipe.gate is None else _gate(None, x, recipe.gate)[0]


# Norms


def _moments(op: Normalization, x: Any) -> Any:
    rank = len(x.shape)
    return norm_moments.moments(read(x, "float32"), rank, op.axis % rank)[:2]


def _norm(op: Normalization, x: Any, mean: Any, variance: Any, *others: Any) -> Any:
    (gamma, beta, residual, *_), wide, rank = (*others, None), read(x, "float32"), len(x.shape)
    if op.batch_statistics:  # from x again, for their derivatives
        batch = norm_moments.moments(wide, rank, op.axis % rank)
        z = norm_moments.normalize(batch, gamma, beta, op.epsilon, rank, op.axis % rank)
    else:  # Keras' own form, which converters know
        z = ops.batch_normalization(wide, mean, variance, op.axis, beta, gamma, op.epsilon)
    z = z if residual is None else z + read(residual, "float32")
    return [read(op.activation(z), dtype_of(x))]


def _norm_backward(pullback: Pullback, _: Any, op: Normalization, *inputs: Any) -> Any:
    x, mean, variance, gamma, beta, dy, *kept = inputs
    passed = []
    if kept and op.keeps_output:
        dy, op = op.activation.through(kept.pop(), dy), replace(op, activation=LINEAR)
        passed = [dy]
    sources = x, gamma, beta, *kept
    return *pullback(lambda x, *xs: _norm(op, x, mean, variance, *xs)[0], sources, dy), *passed


def _activate_backward(pullback: Pullback, _: Any, op: Activating, x: Any, dy: Any) -> Any:
    activation = op.activation
    return (
        [activation.through(x, dy)]
        if activation.tells_slope
        else pullback(activation.__call__, [x], dy)
    )


def _sample_norm(op: SampleNormalization, x: Any, gamma: Any, beta: Any, *others: Any) -> Any:
    residual, addend = others
    total = _plus(x, addend)
    sizes, width = sizes_of(x), math.prod(gamma.shape)
    if op.groups:
        shape = (sizes[0], math.prod(sizes[1:-1]), op.groups, width // op.groups)
    else:
        shape = (math.prod(sizes[: -len(gamma.shape)]), 1, 1, width)
    runs = ops.reshape(read(total, "float32"), shape)
    mean = ops.mean(runs, (1, 3), keepdims=True)
    runs, mean = (runs - mean, mean) if op.centered else (runs, ops.zeros_like(mean))
    variance = ops.mean(ops.square(runs), (1, 3), keepdims=True)
    inverse = ops.rsqrt(variance + op.epsilon)
    z = ops.reshape(runs * inverse, sizes) * gamma + beta
    y = op.activation(z if residual is None else z + read(residual, "float32"))
    statistics = ops.reshape(ops.stack([mean, variance if op.groups else inverse], -1), (-1, 2))
    return read(y, dtype_of(x)), ops.stop_gradient(statistics), total


def _sample_norm_backward(pullback: Pullback, _: Any, op: Any, *inputs: Any) -> Any:
    x, gamma, beta, residual, _, dy, skip = inputs

    def forward(x: Any, gamma: Any, beta: Any, residual: Any = None) -> Any:
        return _sample_norm(op, x, gamma, beta, residual, None)[0]

    dx, *others = pullback(forward, [x, gamma, beta, *[residual] * (residual is not None)], dy)
    return _plus(dx, skip), *others


# Convolutions


def _product(op: Convolution, x: Any, weights: Any) -> Any:
    if op.layout is Layout.MATRIX:
        return ops.matmul(x, weights)
    strides, dilations = ([getattr(a, name) for a in op.axes] for name in ("stride", "dilation"))
    options = {"data_format": "channels_last", "dilation_rate": tuple(dilations)}
    padding = "same" if op.same else "valid"
    if op.layout is Layout.TRANSPOSED:
        least = [axis.span % 2 if op.same else axis.span for axis in op.axes]
        extra = tuple(growth - n for growth, n in zip(op.growth, least, strict=True))
        return ops.conv_transpose(x, weights, tuple(strides), padding, extra, **options)
    zeros = [(0, 0), *((axis.before, axis.after) for axis in op.axes), (0, 0)]
    x = ops.pad(x, zeros) if any(map(any, zeros)) else x
    convolve = ops.depthwise_conv if op.layout is Layout.DEPTHWISE else ops.conv
    return convolve(x, weights, tuple(strides), padding, **options)


def _conv(op: Convolution, x: Any, weights: Any, bias: Any, *ending: Any) -> Any:
    z = _plus(_product(op, x, weights), bias)
    y = _made(Recipe((op.epsilon, op.activation, False), z, *ending))  # type: ignore[arg-type]
    return y, *(_moments(Normalization(-1, 0, LINEAR, True), y) if op.measures else ())


def _conv_input_gradient(pullback: Pullback, shapes: Any, op: Convolution, *inputs: Any) -> Any:
    dy, weights, skip = inputs
    (dx,) = pullback(lambda x: _product(op, x, weights), [ops.zeros(shapes[0], "float32")], dy)
    return [_plus(dx, skip)]


def _conv_weight_gradient(pullback: Pullback, shapes: Any, op: Any, x: Any, dy: Any) -> Any:
    zeros = ops.zeros(shapes[0], "float32")
    (dweights,) = pullback(functools.partial(_product, op, x), [zeros], dy)
    return dweights, ops.sum(dy, tuple(range(len(dy.shape) - 1)))


# Pools


def _taps(op: Pooling, x: Any, beyond: float, zero: float = 0.0) -> Any:
    """What each output reads, along a new first axis."""
    sizes = sizes_of(x)[1:-1]
    outputs = [axis.outputs(n, op.same) for axis, n in zip(op.axes, sizes, strict=True)]
    zeros = [(axis.before, axis.after) for axis in op.axes]
    padding = [axis.padding(*ends) for axis, *ends in zip(op.axes, sizes, outputs, strict=True)]
    for widths, value in ((zeros, zero), (padding, beyond)):
        x = ops.pad(x, [(0, 0), *widths, (0, 0)], constant_values=value)
    slices = (
        [slice(tap, tap + (n - 1) * axis.stride + 1, axis.stride) for tap in range(axis.kernel)]
        for axis, n in zip(op.axes, outputs, strict=True)
    )
    return ops.stack([x[(slice(None), *index)] for index in itertools.product(*slices)])


def _pooled(op: Pooling, x: Any, choices: Any) -> Any:
    """It is linear in x."""
    taps = _taps(op, x, 0.0)
    if choices is None:
        return ops.sum(taps, 0) / ops.sum(_taps(op, ops.ones_like(x[:1, ..., :1]), 0.0, 1.0), 0)
    numbers = ops.reshape(ops.arange(taps.shape[0], dtype="int32"), (-1, *[1] * len(x.shape)))
    return ops.sum(ops.where(ops.equal(numbers, ops.cast(choices, "int32")), taps, 0.0), 0)


def _pool(op: Pooling, x: Any) -> Any:
    choices = None
    if op.is_max:
        taps = ops.stop_gradient(_taps(op, x, -math.inf))
        # Not `argmax`, which on a CPU moves zeros, and may miss a NaN.
        best = ops.logical_or(ops.isnan(taps), ops.equal(taps, ops.max(taps, 0)))
        choices = ops.cast(ops.argmax(ops.cast(best, "int32"), 0), "uint8")
    return _pooled(op, x, choices), choices


def _pool_backward(pullback: Pullback, shapes: Any, op: Pooling, *inputs: Any) -> Any:
    dy, choices, skip = inputs
    (dx,) = pullback(lambda x: _pooled(op, x, choices), [ops.zeros(shapes[0], "float32")], dy)
    return [_plus(dx, skip)]


def _mean(_: Any, x: Any) -> Any:
    return [ops.mean(x, tuple(range(1, len(x.shape) - 1)))]


def _mean_backward(pullback: Pullback, shapes: Any, op: Any, dy: Any, skip: Any) -> Any:
    (dx,) = pullback(lambda x: _mean(op, x)[0], [ops.zeros(shapes[0], "float32")], dy)
    return [_plus(dx, skip)]


def _gate(_: Any, x: Any, gate: Any) -> Any:
    return [x * ops.reshape(gate, (-1, *[1] * (len(x.shape) - 2), gate.shape[-1]))]


def _gate_backward(pullback: Pullback, _: Any, op: Any, x: Any, gate: Any, dy: Any) -> Any:
    return pullback(lambda *xs: _gate(op, *xs)[0], [x, gate], dy)


_FORWARD: dict[str, Callable[..., Any]] = {
    "moments": _moments,
    "norm": _norm,
    "activate": lambda op, x: [op.activation(x)],
    "sample_norm": _sample_norm,
    "conv": _conv,
    "pool": _pool,
    "mean": _mean,
    "gate": _gate,
}
_BACKWARD: dict[str, Callable[..., Any]] = {
    "norm_backward": _norm_backward,
    "activate_backward": _activate_backward,
    "sample_norm_backward": _sample_norm_backward,
    "conv_input_gradient": _conv_input_gradient,
    "conv_weight_gradient": _conv_weight_gradient,
    "pool_backward": _pool_backward,
    "mean_backward": _mean_backward,
    "gate_backward": _gate_backward,
}
