"""The launches of a layer, RMS or group norm. sample_norm.py tells what they do."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from keras_fastnorm.backends.torch.triton import launch
from keras_fastnorm.backends.torch.triton.norm_launches import aligned

WIDEST = 4096  # a row or a group must fit one tile
_TILE = 2048  # elements, unless a row has more
_MOST_PROGRAMS = 1024  # in the backward pass, where each writes its own partial sums


def constants_for(width: int) -> tuple[int, int, int]:
    """The kernel's ALIGN, WIDTH and HEIGHT for rows or groups of this width."""
    wide = 1 << (width - 1).bit_length()
    return math.gcd(width, 8), wide, max(_TILE // wide, 1)


def run(
    forward: bool, inputs: Sequence[Any], outputs: Sequence[Tensor], attributes: dict[str, Any]
) -> None:
    x, gamma, beta, *others = inputs
    tensors = aligned(x), gamma.contiguous(), beta.contiguous(), *map(aligned, others)
    groups, epsilon, parameter = (attributes[name] for name in ("groups", "epsilon", "parameter"))
    channels, kernels = gamma.numel(), launch.kernels("sample_norm")
    rows, width = x.numel() // channels, channels // (groups or 1)
    constants: tuple[Any, ...] = (*constants_for(width), attributes["activation"])
    units, height = width // constants[0], constants[2]
    if groups:
        kernel = kernels.groups_forward if forward else kernels.groups_backward
        count, programs, sizes = len(x), len(x) * groups, (groups, units, rows // len(x))
    else:
        kernel = kernels.rows_forward if forward else kernels.rows_backward
        span = height * (1 if forward else math.ceil(rows / height / _MOST_PROGRAMS))
        count = programs = math.ceil(rows / span)
        sizes, constants = (rows, units, span), (*constants, attributes["centered"])
    if forward:
        results = (*outputs, None)[:3]
        launch.launch(kernel, programs, (*tensors, *results, epsilon, parameter, *sizes), constants)
        return
    dx, dgamma, dbeta, dresidual = (*outputs, None)[:4]
    parts = gamma.new_empty((count, 2, *gamma.shape))
    numbers = parameter, *attributes["kink_slopes"]
    launch.launch(kernel, programs, (*tensors, dx, parts, dresidual, *numbers, *sizes), constants)
    torch.sum(parts[:, 0], 0, out=dgamma)
    torch.sum(parts[:, 1], 0, out=dbeta)
