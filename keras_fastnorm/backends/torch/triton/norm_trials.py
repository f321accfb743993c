"""Whether our Triton kernels may run a norm, by a trial against PyTorch's on made-up tensors."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.nn import functional

from keras_fastnorm.backends.torch import batch_norm, context, moving_average
from keras_fastnorm.backends.torch.triton import (
    kernels,
    norm_launches,
    sample_norm_launches,
    trials,
)
from keras_fastnorm.graph.types import Node
from keras_fastnorm.native.kernels import unsupported_dtype
from keras_fastnorm.ops.activations import Activation
from keras_fastnorm.ops.base import Op, plus
from keras_fastnorm.ops.batch_norm import BatchNorm
from keras_fastnorm.ops.kernels import Context, forced
from keras_fastnorm.ops.sample_norm import SampleNorm

_SAMPLES = [4**power for power in range(6)]
_GUESS = 32  # for a size that a compiler leaves open


def unsupported(node: Node, here: Context) -> str:
    if reason := unsupported_dtype(node) or context.unsupported(node, here):
        return reason
    op, x = node.op, node.inputs[0]
    sizes = [n if isinstance(n, int) else _GUESS for n in x.shape]
    size, given = (
        trials.size_class(math.prod(sizes)),
        tuple(each is not None for each in node.inputs),
    )
    # Fix the run-time scalars, so that ops which compile to the same kernel share one trial.
    op = replace(op, epsilon=1e-3, activation=Activation(op.activation.name, 0.75, (0.75, 0.0)))
    if isinstance(op, BatchNorm):
        if op.axis != len(sizes) - 1 and forced() != trials.ROUTE:
            return "its channels are not last"
        channels, samples, op = node.inputs[3].shape[0], 1, replace(op, axis=2)
        # A small case that compiles to the same kernel, with enough rows for more than one chunk.
        fewer, small = min(channels, 64 + math.gcd(channels, 8)), op
        shape = (1, 4 * norm_launches.tiling((1, fewer)).constants[2] + 3, fewer)
    else:
        channels, groups = math.prod(node.inputs[1].shape), op.groups
        if channels // (groups or 1) > sample_norm_launches.WIDEST:
            return f"it normalizes over more than {sample_norm_launches.WIDEST} channels"
        samples = trials.size_class(sizes[0], _SAMPLES) if groups else 1
        small, height = (
            replace(op, groups=min(groups, 2)),
            sample_norm_launches.constants_for(channels // (groups or 1))[2],
        )
        shape = (2, height + 3, channels // max(groups, 2) * 2 if groups else channels)
    real = (samples, max(size // 2 // channels // samples, 2), channels)
    contenders = functools.partial(_contenders, here.device, given, x.dtype)
    return trials.verdict(
        *(here.device, (small, given, x.dtype, shape), lambda: contenders(small, shape, "float32")),
        *((op, real), lambda: contenders(op, real, x.dtype)),
    )


def _contenders(
    device: str, given: Sequence[bool], dtype: str, op: Op, shape: Any, their_dtype: str
) -> tuple[trials.Run, trials.Run]:
    run = functools.partial(_run, device, given, dtype, op, shape)
    theirs = _their_batch_norm if isinstance(op, BatchNorm) else _their_sample_norm
    return run(kernels.apply, dtype), run(theirs, their_dtype)


def _run(
    device: str,
    given: Sequence[bool],
    rounded_to: str,
    op: Op,
    shape: Any,
    forward: Callable[..., Sequence[Any]],
    dtype: str,
) -> trials.Run:
    draw = trials.numbers(device)

    def batch() -> Any:
        return (draw(*shape) + 0.5).to(getattr(torch, rounded_to)).to(getattr(torch, dtype))

    gamma, beta, dy = draw(shape[-1]), draw(shape[-1]) * getattr(op, "centered", True), batch()
    if isinstance(op, BatchNorm):
        statistics = [draw(shape[-1]).exp() if given[1] else None for _ in range(2)]
        inputs = [batch(), *statistics, gamma, beta, batch() if given[5] else None]
    else:
        statistics, inputs = (
            [],
            [batch(), gamma, beta, *(batch() if has else None for has in given[3:])],
        )
    fixed = (*statistics, None if getattr(op, "centered", True) else beta)
    tensors = (x for x in inputs if x is not None)
    sources = [x.requires_grad_() for x in tensors if not any(x is each for each in fixed)]

    def run() -> list[Any]:
        outputs = forward(op, *inputs)
        results = [outputs[0], *[outputs[-1]] * op.accumulates]
        moments = outputs[1:] if isinstance(op, BatchNorm) else ()
        return [*results, *moments, *torch.autograd.grad(results, sources, [dy] * len(results))]

    return run


def _their_batch_norm(op: BatchNorm, *inputs: Any) -> Sequence[Any]:
    y, *moments = batch_norm.forward(op, *inputs)
    return (y, moments[0], *moving_average.variances(moments[1:])) if moments else (y,)


def _their_sample_norm(op: SampleNorm, x: Any, *others: Any) -> Sequence[Any]:
    (gamma, beta), x = (weight.to(x.dtype) for weight in others[:2]), plus(x, others[3])
    if op.groups:
        z = functional.group_norm(x.movedim(-1, 1), op.groups, gamma, beta, op.epsilon)
        z = z.movedim(1, -1)
    elif op.centered:
        z = functional.layer_norm(x, gamma.shape, gamma, beta, op.epsilon)
    else:
        z = functional.rms_norm(x, gamma.shape, gamma, op.epsilon)
    return op.activation(plus(z, others[2])), x
