"""PyTorch: our Triton kernels on a GPU, and its own fused ops."""

from typing import Any

import torch

from keras_fastnorm.backends.base import Backend, Eager
from keras_fastnorm.backends.torch import (
    compat,
    context,
    conv,
    devices,
    launch,
    moving,
    norm,
    norm_trial,
    norm_triton,
    trials,
    update,
    update_trial,
    update_triton,
)
from keras_fastnorm.ops import norm_reference
from keras_fastnorm.ops.conv import ConvKernel
from keras_fastnorm.ops.norm import NormKernel
from keras_fastnorm.ops.update import UpdateKernel, reference

_TRITON: dict[str, Any] = {
    "applies": trials.applies,
    "unavailable": launch.unavailable,
    "compiles": True,
}

BACKEND = Backend(
    norms=(
        NormKernel("triton", norm_triton.forward, obstacle=norm_trial.obstacle, **_TRITON),
        NormKernel("framework", norm.forward, obstacle=norm.obstacle),
        NormKernel("portable", norm_reference.forward, plain=True),
    ),
    convolutions=(
        ConvKernel(
            "framework", conv.forward, obstacle=conv.obstacle, compiles=True, bias_is_a_pass=True
        ),
    ),
    updates=(
        UpdateKernel(
            "triton",
            update_triton.forward,
            obstacle=update_trial.obstacle,
            whole_step=update_triton.whole_step,
            **_TRITON,
        ),
        UpdateKernel("framework", update.forward, update.applies, update.obstacle),
        UpdateKernel(
            "framework", reference, obstacle=update.foreach_obstacle, note="Keras' own foreach ops"
        ),
        UpdateKernel("portable", reference, plain=True),
    ),
    all_finite=update.all_finite,
    facts=trials.facts,
    context=context.context,
    is_compiling=torch.compiler.is_compiling,
    constant=torch.compiler.assume_constant_result,
    is_hooked=compat.is_hooked,
    are_all_hooked=compat.are_all_hooked,
    compiler="torch.compile",
    eager=Eager(context.situation, context.signature, moving.Backlog, compat.clear_gradients),
    devices=devices.TorchDevices(),
)
