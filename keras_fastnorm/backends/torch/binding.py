"""Lends PyTorch's CPU tensors, and its threads, to the C interface."""

import ctypes
import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from keras_fastnorm import cgroups
from keras_fastnorm.backends.torch import compat
from keras_fastnorm.native import library
from keras_fastnorm.ops.base import Attributes

_DTYPES = {getattr(torch, name): number for name, number in library.DTYPES.items()}

_DTYPE, _SHAPE = operator.attrgetter("dtype"), operator.attrgetter("shape")


@torch.compiler.assume_constant_result
def problem() -> str:
    """Why there are no native kernels, or an empty string."""
    core = library.load()
    return library.notice(core if isinstance(core, str) else "", "PyTorch's")


@torch.compiler.assume_constant_result
def isa() -> str:
    return library.require().isa


@functools.lru_cache(maxsize=1)
def _library(threads: int) -> library.Library:
    """The library, set to run on PyTorch's threads. A new thread count sets it up again."""
    core, team = library.require(), getattr(ctypes.CDLL(compat.EXTENSION), "GOMP_parallel", None)
    # OpenMP's threads spin after each of PyTorch's ops, so ours would fight them for the cores.
    core.borrow_team(team)
    # OpenMP may have pinned this thread to one core, so its affinity would undercount the cores.
    core.set_threads(min(threads, cgroups.cores(by_affinity=team is None)))
    return core


def call(name: str, inputs: Sequence[Any], outputs: Sequence[Any], attributes: Attributes) -> None:
    """Writes into `outputs`. An input that is left out is None."""
    absent = 0
    dense: list[Tensor] = []
    for index, x in enumerate(inputs):
        if x is None:
            absent |= 1 << index
        else:
            dense += (x,)
    for x in (*dense, *outputs):
        if not x.is_cpu or x.layout != torch.strided:
            raise ValueError(f"Expected dense tensors on the CPU. Received: {x.layout}, {x.device}")
    if False in map(Tensor.is_contiguous, outputs):
        raise ValueError(f"Expected `{name}` to write into contiguous tensors.")
    dense = [*map(Tensor.contiguous, map(Tensor.resolve_neg, dense))]
    core = _library(torch.get_num_threads())
    buffers: list[Any] = []
    # `map` is quicker than a loop, and a step makes thousands of these calls.
    for tensors, address in ((dense, compat.address_to_read), (outputs, Tensor.data_ptr)):
        dtypes = map(_DTYPES.get, map(_DTYPE, tensors), itertools.repeat(library.OTHER_DTYPE))
        buffers += [(map(address, tensors), [*map(_SHAPE, tensors)], dtypes)]
    core.call(name, buffers[0], buffers[1], attributes, absent)
