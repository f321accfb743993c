"""The launches that make up an optimizer's step. update.py tells what they do."""

import functools
import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keras_fastnorm.backends.torch.triton import launch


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
    """Updates non-empty float32 weights in place. `state` lists all of one slot, then the next."""
    kernels, count, device = launch.kernels("update"), len(weights), scalars.device
    gradients = list(map(Tensor.contiguous, gradients))
    tensors = (*gradients, *weights, *(averages or weights), *state)
    sizes, addresses = tuple(map(Tensor.numel, weights)), map(Tensor.data_ptr, tensors)
    # The kernel sees only addresses, and a bad access would ruin the process's CUDA context.
    fits = tuple(map(Tensor.numel, tensors)) == sizes * (len(tensors) // count)
    if not fits or {(x.device, x.dtype) for x in tensors} != {(device, torch.float32)}:
        raise ValueError(
            "Expected each gradient and each state variable to have its variable's size, and all "
            f"to be float32 on {device}."
        )
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
    table = _table(sizes, tuple(decays), tuple(addresses), device, stream)
    chunks = _chunks(sizes, device, stream)
    programs = chunks.shape[0]

    def norms(parts: Tensor, each: bool) -> Tensor:
        roots = scalars.new_empty(count if each else 1)
        arguments = (table if each else None, parts, roots, programs)
        launch.launch(kernels.norms, roots.shape[0], arguments, ())
        return roots

    roots = None
    if clipping in ("norm", "global_norm"):
        parts = scalars.new_empty(programs)
        launch.launch(kernels.squares, programs, (table, chunks, scalars, parts), ())
        roots = norms(parts, clipping == "norm")
    trust = scalars.new_empty((2, programs)) if rule == "lamb" else None
    constants = (rule, len(state) // count, clipping, bool(averages))
    launch.launch(kernels.update, programs, (table, chunks, scalars, roots, trust), constants)
    if trust is not None:
        try:
            arguments = (table, chunks, scalars, norms(trust[0], True), norms(trust[1], True))
            launch.launch(kernels.trust, programs, arguments, (bool(averages),))
        except Exception as error:  # too late for another route
            raise RuntimeError("Lamb's step failed after its moments had moved.") from error


def _chunk_counts(sizes: tuple[int, ...]) -> np.ndarray:
    return -(-np.array(sizes, np.int64) // launch.kernels("update").CHUNK.value)


# Cached by stream too, since an asynchronous upload is safe only on the stream that made it.


@functools.lru_cache(maxsize=16)
def _chunks(sizes: tuple[int, ...], device: torch.device, stream: Any) -> Tensor:
    return _upload(np.repeat(np.arange(len(sizes), dtype=np.int64), _chunk_counts(sizes)), device)


@functools.lru_cache(maxsize=16)
def _table(
    sizes: tuple[int, ...],
    decays: tuple[bool, ...],
    addresses: tuple[int, ...],
    device: torch.device,
    stream: Any,
) -> Tensor:
    pointers = np.array(addresses, np.int64).reshape(-1, len(sizes))
    firsts = list(itertools.accumulate(_chunk_counts(sizes)[:-1], initial=0))
    columns = np.vstack([sizes, firsts, decays, (pointers % 16 == 0).all(0), pointers])
    table = np.zeros((len(sizes), launch.kernels("update").COLUMNS.value), np.int64)
    table[:, : len(columns)] = columns.T
    return _upload(table, device)


def _upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Copies to the device from pinned memory, so the host needn't wait for earlier work."""
    tensor = torch.from_numpy(array)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)
