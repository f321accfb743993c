"""Whether our Triton kernels may run a norm."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import torch

from keras_fastnorm.backends.torch import norm as framework
from keras_fastnorm.backends.torch import norm_fused, trials, triton_norm
from keras_fastnorm.ops import kernels
from keras_fastnorm.ops.epilogue import Activation, Epilogue
from keras_fastnorm.ops.kernels import Context
from keras_fastnorm.ops.norm import Norm, Normalized
from keras_fastnorm.ops.tensors import dtype_of


class _Variant(NamedTuple):
    """All that a kernel is compiled for."""

    dtype: str
    training: bool
    activation: str
    adds: bool
    scales: bool
    centers: bool
    biased: bool
    channels: int


def obstacle(norm: Norm, here: Context) -> str:
    if reason := norm_fused.obstacle(norm, here):
        return reason
    if norm.axis != norm.rank - 1 and kernels.forced() != trials.ROUTE:
        return "its channels are not last"
    if not torch.is_tensor(norm.x):  # a stand-in
        return ""
    size = trials.size_class(norm.x.numel())
    flags = [x is not None for x in (norm.epilogue.residual, norm.gamma, norm.beta, norm.bias)]
    variant = dtype_of(norm.x), norm.batch_statistics, norm.epilogue.activation.name, *flags
    return _verdict(str(norm.x.device), size, *variant, norm.channels)


@torch.compiler.assume_constant_result
def _verdict(device: str, size: int, *fields: Any) -> str:
    real = _Variant(*fields)
    # Fewer channels that compile to the same kernel, and rows for two chunks and a bit.
    small = real._replace(channels=min(real.channels, 64 + math.gcd(real.channels, 8)))
    rows = 4 * triton_norm.tiling((1, small.channels)).constants[2] + 3
    checked = functools.partial(_contenders, device, small, rows, "float32")
    rows = max(size // 2 // real.channels, 2)
    timed = functools.partial(_contenders, device, real, rows, real.dtype)
    return trials.verdict(device, small, checked, (size, real.channels), timed)


def _contenders(device: str, v: _Variant, rows: int, their_dtype: str) -> tuple[Any, Any]:
    ours = _run(norm_fused.by_triton, device, v, rows, v.dtype)
    return ours, _run(framework.forward, device, v, rows, their_dtype)


def _run(
    forward: Callable[[Norm], Normalized], device: str, v: _Variant, rows: int, dtype: str
) -> trials.Run:
    draw, shape = trials.numbers(device), (1, 1, rows, v.channels)

    def batch() -> Any:
        return (draw(*shape) + 0.5).to(getattr(torch, v.dtype)).to(getattr(torch, dtype))

    x, dy, residual = batch(), batch(), batch() if v.adds else None
    gamma, beta, bias = (draw(v.channels) if has else None for has in v[4:7])
    sources = [t.requires_grad_() for t in (x, residual, gamma, beta) if t is not None]
    moving = [keras.Variable(draw(v.channels).exp(), dtype="float32") for _ in range(2)]
    norm = Norm(
        *(x, gamma, beta, moving[0], moving[1], 4, 3, 1e-3, 0.5, dtype, v.training, v.training),
        *(None, False, None, Epilogue(residual, Activation(v.activation, 0.75)), bias),
    )

    def run() -> list[Any]:
        y = forward(norm).y
        return [y, *torch.autograd.grad(y, sources, dy), *(each.value for each in moving)]

    return run
