"""The launches of a batch norm's forward and backward pass. norm.py tells what they do."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from keras_fastnorm.backends.torch.triton import launch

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
    """Cuts x into programs by its shape alone, so sums have the same order on every run and GPU."""
    rows, channels = math.prod(shape[:-1]), shape[-1]
    align, width = math.gcd(channels, 8), min(_WIDEST, 1 << (channels - 1).bit_length())
    height, blocks = _TILE // width, math.ceil(channels / width)
    tiles = math.ceil(rows / height)
    chunks = min(height, math.ceil(tiles / _LEAST_TILES), max(_MOST_PROGRAMS // blocks, 1))
    span = math.ceil(tiles / chunks) * height
    sizes = rows, channels // align, span
    return Tiling(math.ceil(rows / span), blocks, sizes, (align, width, height))


def aligned(x: Any) -> Any:
    """x as the kernels need it: contiguous, and aligned to 16 bytes."""
    if x is None or (x.is_contiguous() and not x.data_ptr() % 16):
        return x
    return x.clone(memory_format=torch.contiguous_format)


def forward(inputs: Sequence[Any], outputs: Sequence[Tensor], attributes: dict[str, Any]) -> None:
    x, mean, variance, gamma, beta, residual = inputs
    x, residual, kernels = aligned(x), aligned(residual), launch.kernels("norm")
    (chunks, blocks, sizes, constants), parts = tiling(x.shape), None
    if mean is None:
        (mean, variance), parts = outputs[1:], gamma.new_empty((3 * chunks, x.shape[-1]))
        launch.launch(kernels.moments, chunks * blocks, (x, parts, *sizes), constants)
    vectors = map(Tensor.contiguous, (mean, variance, gamma, beta))
    numbers = attributes["epsilon"], attributes["parameter"]
    arguments = (x, residual, outputs[0], parts, *vectors, *numbers, *sizes)
    constants += (attributes["activation"],)  # type: ignore[assignment]
    launch.launch(kernels.forward, chunks * blocks, arguments, constants)


def backward(inputs: Sequence[Any], outputs: Sequence[Tensor], attributes: dict[str, Any]) -> None:
    x, *vectors, dy, saved = inputs
    dy, x, saved, kernels = aligned(dy), aligned(x), aligned(saved), launch.kernels("norm")
    chunks, blocks, sizes, constants = tiling(x.shape)
    dx, dgamma, dbeta, dz = (*outputs, None)[:4]
    activation, training = attributes["activation"], attributes["batch_statistics"]
    residual, y = (None, saved) if attributes["saved_output"] else (saved, None)
    parts = vectors[0].new_empty((2 * chunks, x.shape[-1]))
    numbers = attributes["epsilon"], attributes["parameter"], *attributes["kink_slopes"]
    common = (parts, *map(Tensor.contiguous, vectors), *numbers, *sizes)
    arguments: tuple = (dy, x, residual, y, dz, None if training else dx, *common)
    launch.launch(kernels.gradient_sums, chunks * blocks, arguments, (*constants, activation))
    if dz is not None:
        dy, activation = dz, "linear"
    arguments = (dy, x, dx if training else None, dgamma, dbeta, *common)
    programs = chunks * blocks if training else blocks
    launch.launch(kernels.gradients, programs, arguments, (*constants, activation))
