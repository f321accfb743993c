"""PyTorch: its own fused ops."""

from typing import Any

import torch

from keras_fastnorm.backends.base import Backend
from keras_fastnorm.backends.torch import compat, devices, norm, update
from keras_fastnorm.ops import norm_reference
from keras_fastnorm.ops.kernels import Context
from keras_fastnorm.ops.norm import NormKernel
from keras_fastnorm.ops.update import UpdateKernel, reference


def _context(operands: Any, training: bool) -> Context:
    return Context("compiled by torch.compile" if torch.compiler.is_compiling() else "")


BACKEND = Backend(
    norms=(
        NormKernel("framework", norm.forward, obstacle=norm.obstacle),
        NormKernel("portable", norm_reference.forward, plain=True),
    ),
    updates=(
        UpdateKernel("framework", update.forward, update.applies, update.obstacle),
        UpdateKernel(
            "framework", reference, obstacle=update.foreach_obstacle, note="Keras' own foreach ops"
        ),
        UpdateKernel("portable", reference, plain=True),
    ),
    context=_context,
    is_compiling=torch.compiler.is_compiling,
    is_hooked=compat.is_hooked,
    compiler="torch.compile",
    devices=devices.TorchDevices(),
)
