"""PyTorch's generator is sequential, so PyTorch draws each dropout mask, and we keep it as bits."""

import math
from typing import Any

import numpy as np
import torch

from keras_fastnorm.compat import attention_api
from keras_fastnorm.ops.dropout import Generator
from keras_fastnorm.ops.tensors import Shape


def _draw(layer: Any, shape: Shape) -> torch.Tensor:
    keep, generator = 1.0 - layer.rate, attention_api.torch_generator(layer)
    mask = torch.empty(shape, dtype=torch.bool, device="cpu")
    # A float and a tensor `p` draw different masks, and with a generator Keras passes a tensor.
    mask.bernoulli_(
        keep if generator is None else torch.tensor(keep, device="cpu"), generator=generator
    )
    return torch.from_numpy(np.packbits(mask.numpy(), bitorder="little"))


def _keeps(bits: torch.Tensor, rate: float, shape: Shape) -> torch.Tensor:
    places = torch.arange(8, dtype=torch.uint8, device=bits.device)
    return (bits[:, None] >> places & 1).flatten()[: math.prod(shape)].reshape(shape).bool()


GENERATOR = Generator("bits", _draw, _keeps)
