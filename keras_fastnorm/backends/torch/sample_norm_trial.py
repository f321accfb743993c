"""Whether our Triton kernels may run a layer, RMS or group norm."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from keras_fastnorm.backends.torch import context, trials, triton_sample_norm
from keras_fastnorm.native import norms, tables
from keras_fastnorm.ops.epilogue import Activation
from keras_fastnorm.ops.kernels import Context
from keras_fastnorm.ops.producer import Produced, SampleNorm
from keras_fastnorm.ops.tensors import dtype_of


class _Variant(NamedTuple):
    """All that a kernel is compiled for."""

    dtype: str
    activation: str
    centered: bool
    adds_before: bool
    adds_after: bool
    passes_on: bool
    groups: int
    channels: int


def forward(norm: SampleNorm) -> Produced:
    return norms.normalize_samples(triton_sample_norm.BINDING, norm)


def obstacle(norm: SampleNorm, _: Context) -> str:
    if reason := tables.dtype_obstacle(norm) or context.producer_obstacle(norm):
        return reason
    channels = math.prod(list(norm.shape))
    if channels // (norm.groups or 1) > triton_sample_norm.WIDEST:
        return f"it normalizes over more than {triton_sample_norm.WIDEST} channels"
    if not torch.is_tensor(norm.x):  # a stand-in
        return ""
    flags = norm.centered, norm.other is not None, norm.residual is not None, norm.passes_on
    variant = dtype_of(norm.x), norm.activation.name, *flags, norm.groups, channels
    samples = trials.size_class(norm.x.shape[0], _SAMPLES) if norm.groups else 1
    return _verdict(str(norm.x.device), trials.size_class(norm.x.numel()), samples, *variant)


_SAMPLES = [4**power for power in range(6)]


@torch.compiler.assume_constant_result
def _verdict(device: str, size: int, samples: int, *fields: Any) -> str:
    v = _Variant(*fields)
    height = triton_sample_norm.constants_for(v.channels // (v.groups or 1))[2]
    small = v._replace(
        groups=min(v.groups, 2),
        channels=v.channels // max(v.groups, 2) * 2 if v.groups else v.channels,
    )
    checked = functools.partial(_contenders, device, small, (2, height + 3), "float32")
    rows = max(size // 2 // v.channels // samples, 2)
    timed = functools.partial(_contenders, device, v, (samples, rows), v.dtype)
    return trials.verdict(device, small, checked, (size, samples, v.groups), timed)


def _contenders(device: str, v: _Variant, shape: Any, their_dtype: str) -> tuple[Any, Any]:
    return _run(forward, device, v, shape, v.dtype), _run(_theirs, device, v, shape, their_dtype)


def _theirs(norm: SampleNorm) -> Produced:
    x = norm.x if norm.other is None else norm.x + norm.other
    gamma, beta = norm.gamma.to(x.dtype), norm.beta.to(x.dtype)
    if norm.groups:
        z = functional.group_norm(x.movedim(-1, 1), norm.groups, gamma, beta, norm.epsilon).movedim(
            1, -1
        )
    elif norm.centered:
        z = functional.layer_norm(x, norm.shape, gamma, beta, norm.epsilon)
    else:
        z = functional.rms_norm(x, norm.shape, gamma, norm.epsilon)
    return Produced(norm.activation(z if norm.residual is None else z + norm.residual), x)


def _run(function: Any, device: str, v: _Variant, shape: Any, dtype: str) -> trials.Run:
    draw = trials.numbers(device)

    def batch(wanted: bool = True) -> Any:
        values = (draw(*shape, v.channels) + 0.5).to(getattr(torch, v.dtype))
        return values.to(getattr(torch, dtype)) if wanted else None

    x, other, residual, dy = map(batch, (True, v.adds_before, v.adds_after, True))
    gamma, beta = draw(v.channels), draw(v.channels) * v.centered
    learned = (x, other, residual, gamma, beta if v.centered else None)
    sources = [t.requires_grad_() for t in learned if t is not None]
    norm = SampleNorm(
        x=x,
        gamma=gamma,
        beta=beta,
        shape=(v.channels,),
        groups=v.groups,
        centered=v.centered,
        epsilon=1e-3,
    )
    norm.other, norm.residual, norm.passes_on = other, residual, v.passes_on
    norm.activation = Activation(v.activation, 0.75)

    def run() -> list[Any]:
        results = function(norm)[: 2 if v.adds_before or v.passes_on else 1]
        return [*results, *torch.autograd.grad(results, sources, [dy] * len(results))]

    return run
