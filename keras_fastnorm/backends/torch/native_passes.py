"""The passes of `triton_norm` and `triton_update`, by our CPU kernels."""

from typing import Any

import torch
from torch import Tensor

from keras_fastnorm.backends.torch import binding
from keras_fastnorm.native.norms import Normalization
from keras_fastnorm.ops.epilogue import Activation


def _op(settings: Any, remade: bool = False) -> Normalization:
    activation = Activation(settings.activation, settings.parameter)
    return Normalization(settings.axis, settings.epsilon, activation, settings.training, remade)


def vectors_of(statistics: Tensor, gamma: Any, beta: Any, bias: Any, settings: Any) -> list[Tensor]:
    mean, variance = statistics[0], statistics[1]
    mean = mean if bias is None or settings.training else mean - bias
    gamma = torch.ones_like(mean) if gamma is None else gamma.float()
    return [mean, variance, gamma, torch.zeros_like(mean) if beta is None else beta.float()]


def forward(
    inputs: tuple, moving: tuple[Tensor, Tensor], in_place: bool, settings: Any, moments: Any = None
) -> tuple[Tensor, Tensor]:
    """Its statistics are x's mean and variance, and a frozen norm's 1 / deviation."""
    (x, residual, gamma, beta, bias), op = inputs, _op(settings)
    x, returns_moving = x.contiguous(), settings.training and not in_place
    statistics = x.new_zeros((5 if returns_moving else 3, len(moving[0])), dtype=torch.float32)
    mean, variance, inverse, *new = statistics.unbind()
    if settings.training:
        if moments:
            torch.stack(moments, out=statistics[:2])
        else:
            binding.call("moments", [x], [mean, variance], op.numbers, "")
        for target, old in zip(new, moving, strict=False):
            target.copy_(old)
        _move(mean if bias is None else mean + bias, variance, new or moving, settings.momentum)
    else:
        mean.copy_(moving[0])
        torch.rsqrt(variance.copy_(moving[1]) + settings.epsilon, out=inverse)
    added = [] if residual is None else [residual]
    vectors = vectors_of(statistics, gamma, beta, bias, settings)
    return binding.run(op.forward(x, *vectors, *added))[0], statistics


def _move(mean: Tensor, variance: Tensor, moving: Any, momentum: float) -> None:
    wide = [each.float() for each in moving]
    binding.call("move_statistics", [mean, variance], wide, (momentum, 1.0 - momentum), "")
    for target, values in zip(moving, wide, strict=True):
        target.copy_(values)  # which also tells autograd of the change


def backward(dy: Tensor, saved: tuple, adds: bool, settings: Any) -> tuple[Any, Any, Any]:
    x, residual, y, gamma, beta, bias, statistics = saved
    vectors = vectors_of(statistics, gamma, beta, bias, settings)
    kept = [t for t in (residual, y) if t is not None]
    # With a residual, dy may be that one's gradient.
    spare = dy if vars(dy).pop(binding.SPARE, False) and not adds else None
    dx, dgamma, dbeta, *dz = binding.run(
        _op(settings, y is None).gradients([x, *vectors, *kept], dy), (), spare
    )
    # The batch's mean takes the bias out.
    dbias = torch.zeros_like(dbeta) if settings.training else dbeta * vectors[2] * statistics[2]
    return dx, dz[0] if dz else None, torch.stack([dgamma, dbeta, dbias])


def step(
    gradients: list[Tensor],
    weights: list[Tensor],
    averages: list[Tensor],
    state: list[Tensor],
    scalars: Tensor,
    decays: list[bool],
    rule: str,
    clipping: str,
) -> None:
    binding.call("update", [scalars, *gradients], [*weights, *state], decays, f"{rule} {clipping}")
    if averages:
        binding.call("average", [scalars], [*weights, *averages], (), "")
