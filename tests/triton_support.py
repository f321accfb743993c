"""Watches Triton's launches with no GPU."""

import numpy as np
import torch

_GUARD = 4096  # bytes on each side
_POISON = 255  # as any float it is a NaN, so a stray read shows as well


def guard(tensor):
    """A copy between guard values, at the same distance from 16 bytes; and its check."""
    size, start = tensor.numel() * tensor.element_size(), _GUARD + tensor.data_ptr() % 16
    block = torch.full((start + size + _GUARD,), _POISON, dtype=torch.uint8, device=tensor.device)
    inside = block[start : start + size].view(tensor.dtype).view(tensor.shape)
    inside.copy_(tensor.detach())

    def check():
        assert (block[:start] == _POISON).all() and (block[start + size :] == _POISON).all()

    return inside, check


def guarded(launch):
    def guarded_launch(kernel, programs, arguments, constants):
        tensors = {x.data_ptr(): x for x in arguments if torch.is_tensor(x)}
        assert all(x.is_contiguous() for x in tensors.values())
        # A buffer that is a part of another stays so.
        copies = {at: guard(x) for at, x in tensors.items() if not _is_inside(x, tensors.values())}
        given = [_moved(x, tensors, copies) if torch.is_tensor(x) else x for x in arguments]
        with np.errstate(all="ignore"):  # the interpreter computes masked lanes too
            launch(kernel, programs, tuple(given), constants)
        for at, (inside, check) in copies.items():
            check()
            tensors[at].data.copy_(inside)

    return guarded_launch


def _is_inside(x, others):
    return any(o.data_ptr() < x.data_ptr() < o.data_ptr() + o.nbytes for o in others)


def _moved(x, tensors, copies):
    at = max(at for at in copies if at <= x.data_ptr())
    start = (x.data_ptr() - at) // tensors[at].element_size()
    return copies[at][0].view(-1)[start : start + x.numel()].view(x.shape)
