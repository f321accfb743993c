"""The launches that make up a norm's forward and backward pass. gpu/norm.py tells what they do."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from keras_fastnorm.backends.torch import launch

_TILE = 4096  # elements: 16 for each thread
_WIDEST = 32  # channels: a whole 128-byte line in float32
_LEAST_TILES = 4  # for each program, so that merging the chunks' sums is a small part of its work
_MOST_PROGRAMS = 2048  # several times what the largest GPU runs at once


class Tiling(NamedTuple):
    chunks: int
    blocks: int  # of channels
    sizes: tuple[int, int, int]  # rows, groups, span
    constants: tuple[int, int, int]  # ALIGN, WIDTH, HEIGHT


@functools.lru_cache(maxsize=1024)
def tiling(shape: tuple[int, ...]) -> Tiling:
    """From the shape alone, so that the order of the sums is the same on every run and GPU."""
    rows, channels = math.prod(shape[:-1]), shape[-1]
    align, width = math.gcd(channels, 8), min(_WIDEST, 1 << (channels - 1).bit_length())
    height, blocks = _TILE // width, math.ceil(channels / width)
    tiles = math.ceil(rows / height)
    chunks = min(height, math.ceil(tiles / _LEAST_TILES), max(_MOST_PROGRAMS // blocks, 1))
    span = math.ceil(tiles / chunks) * height
    sizes = rows, channels // align, span
    return Tiling(math.ceil(rows / span), blocks, sizes, (align, width, height))


def aligned(x: Any) -> Any:
    """As the kernels read it: in order, from a multiple of 16 bytes."""
    if x is None or (x.is_contiguous() and not x.data_ptr() % 16):
        return x
    return x.clone(memory_format=torch.contiguous_format)


def forward(
    inputs: tuple, moving: tuple[Tensor, Tensor], in_place: bool, settings: Any
) -> tuple[Tensor, Tensor]:
    """From x, residual, gamma, beta and bias, gives y and the statistics for `backward`.

    New moving statistics that are not made in place are two more rows of those.
    """
    x, residual, *weights = inputs
    x, residual, kernels = aligned(x), aligned(residual), launch.kernels("norm")
    chunks, blocks, sizes, constants = tiling(x.shape)
    y, parts, channels = torch.empty_like(x), None, x.shape[-1]
    returns_moving = settings.training and not in_place
    statistics = x.new_empty((5 if returns_moving else 3, channels), dtype=torch.float32)
    if settings.training:
        parts = statistics.new_empty((3 * chunks, channels))
        launch.launch(kernels.moments, chunks * blocks, (x, parts, *sizes), constants)
    new = (statistics[3], statistics[4]) if returns_moving else moving
    numbers = settings.momentum, 1.0 - settings.momentum, settings.epsilon, settings.parameter
    arguments = (x, residual, y, parts, statistics, *weights, *moving, *new, *numbers, *sizes)
    launch.launch(kernels.forward, chunks * blocks, arguments, (*constants, settings.activation))
    if settings.training and in_place:
        torch.autograd.graph.increment_version(moving)
    return y, statistics


def backward(dy: Tensor, saved: tuple, adds: bool, settings: Any) -> tuple[Any, Any, Any]:
    """Gives dx; the residual's gradient, unless that is dy; and those of gamma, beta and bias."""
    x, residual, y, gamma, beta, _, statistics = saved
    dy, x, residual, kernels = aligned(dy), aligned(x), aligned(residual), launch.kernels("norm")
    chunks, blocks, sizes, constants = tiling(x.shape)
    activation, training = settings.activation, settings.training
    dx, parts = torch.empty_like(x), statistics.new_empty((2 * chunks, x.shape[-1]))
    dweights = statistics.new_empty((3, x.shape[-1]))
    dz = torch.empty_like(x) if adds and activation != "linear" else None
    common = (parts, statistics, gamma, beta, settings.parameter, *sizes)
    arguments: tuple = (dy, x, residual, y, dz, None if training else dx, *common)
    launch.launch(kernels.gradient_sums, chunks * blocks, arguments, (*constants, activation))
    if dz is not None:
        dy, activation = dz, "linear"
    arguments = (dy, x, dx if training else None, dweights, *common)
    programs = chunks * blocks if training else blocks
    launch.launch(kernels.gradients, programs, arguments, (*constants, activation))
    return dx, dz, dweights
