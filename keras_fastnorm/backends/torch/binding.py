"""Lends PyTorch's CPU tensors, and its threads, to the C interface."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from keras_fastnorm import cgroups
from keras_fastnorm.backends.torch import compat
from keras_fastnorm.native import library
from keras_fastnorm.native.requests import Request

_DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.uint8: 4}
_OTHER_DTYPE = 3

# An attribute of a gradient that only the norm which gets it next can see.
SPARE = "_keras_fastnorm_spare"


@torch.compiler.assume_constant_result
def problem() -> str:
    """Why there are no native kernels, or an empty string."""
    core = library.load()
    return library.notice(core if isinstance(core, str) else "", "PyTorch's")


@torch.compiler.assume_constant_result
def isa() -> str:
    return library.require().isa


@functools.cache
def _library() -> tuple[library.Library, int]:
    core = library.require()
    # OpenMP's threads spin after each of PyTorch's ops, so ours would fight them for the cores.
    core.borrow_team(getattr(ctypes.CDLL(compat.EXTENSION), "GOMP_parallel", None))
    return core, cgroups.cores()


def run(request: Request, after: Sequence[Any] = (), spare: Tensor | None = None) -> list[Tensor]:
    """`spare` becomes the first output. Memory that has just been used is quicker to write."""
    made = new_outputs(request) if spare is None else [spare, *new_outputs(request, 1)]
    call(request.name, request.inputs, made, request.numbers, request.text)
    return made


def new_outputs(request: Request, first: int = 0) -> list[Tensor]:
    new = request.inputs[0].new_empty
    return [
        new(y.shape, dtype=y.dtype and getattr(torch, y.dtype)) for y in request.outputs[first:]
    ]


def call(
    name: str, inputs: Sequence[Any], outputs: Sequence[Any], numbers: Sequence[float], text: str
) -> None:
    """Writes into `outputs`. An input that is left out is None."""
    absent = sum(1 << index for index, x in enumerate(inputs) if x is None)
    inputs = [x for x in inputs if x is not None]
    for x in (*inputs, *outputs):
        if not x.is_cpu or x.layout != torch.strided:
            raise ValueError(f"Expected dense tensors on the CPU. Received: {x.layout}, {x.device}")
    if not all(map(Tensor.is_contiguous, outputs)):
        raise ValueError(f"Expected `{name}` to write into contiguous tensors.")
    dense = [x.resolve_neg().contiguous() for x in inputs]
    core, cores = _library()
    core.set_threads(min(torch.get_num_threads(), cores))
    core.call(name, _buffers(dense), _buffers(outputs), numbers, text, absent)


def _buffers(tensors: Sequence[Tensor]) -> list[library.Buffer]:
    return [(x.data_ptr(), x.shape, _DTYPES.get(x.dtype, _OTHER_DTYPE)) for x in tensors]
