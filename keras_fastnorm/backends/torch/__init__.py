"""PyTorch: our own kernels, native on a CPU and Triton's on a GPU; and else its fused ops."""

from functools import partial
from typing import Any

import torch

from keras_fastnorm.backends.base import Backend, Eager
from keras_fastnorm.backends.torch import (
    binding,
    compat,
    context,
    conv,
    conv_native,
    devices,
    launch,
    moving,
    norm,
    norm_fused,
    norm_trial,
    trials,
    update,
    update_fused,
    update_trial,
)
from keras_fastnorm.ops import norm_reference
from keras_fastnorm.ops.conv import ConvKernel
from keras_fastnorm.ops.kernels import Context
from keras_fastnorm.ops.norm import NormKernel
from keras_fastnorm.ops.update import UpdateKernel, reference

_NATIVE: dict[str, Any] = {"unavailable": binding.problem, "compiles": True, "cpu_only": True}
_TRITON: dict[str, Any] = {
    "applies": trials.applies,
    "unavailable": launch.unavailable,
    "compiles": True,
}


def _on_a_cpu(spec: Any, here: Context) -> bool:
    """Even a forced route must not hand them a GPU's memory."""
    return here.on_cpu


BACKEND = Backend(
    norms=(
        NormKernel("native", norm_fused.natively, _on_a_cpu, norm_fused.obstacle, **_NATIVE),
        NormKernel("triton", norm_fused.by_triton, obstacle=norm_trial.obstacle, **_TRITON),
        NormKernel("framework", norm.forward, obstacle=norm.obstacle),
        NormKernel("portable", norm_reference.forward, plain=True),
    ),
    convolutions=(
        ConvKernel(
            "native",
            conv_native.forward,
            lambda conv, here: here.on_cpu and conv.depthwise,
            conv_native.obstacle,
            bias_is_a_pass=True,
            **_NATIVE,
        ),
        ConvKernel(
            "native",
            conv_native.forward,
            lambda conv, here: here.on_cpu and here.differentiated and not conv.depthwise,
            conv_native.obstacle,
            note="only in training",
            **_NATIVE,
        ),
        ConvKernel(
            "framework", conv.forward, obstacle=conv.obstacle, compiles=True, bias_is_a_pass=True
        ),
    ),
    updates=(
        UpdateKernel(
            "native",
            partial(update_fused.forward, True),
            _on_a_cpu,
            update_fused.obstacle,
            whole_step=partial(update_fused.whole_step, True),
            **_NATIVE,
        ),
        UpdateKernel(
            "triton",
            partial(update_fused.forward, False),
            obstacle=update_trial.obstacle,
            whole_step=partial(update_fused.whole_step, False),
            **_TRITON,
        ),
        UpdateKernel("framework", update.forward, update.applies, update.obstacle),
        UpdateKernel(
            "framework", reference, obstacle=update.foreach_obstacle, note="Keras' own foreach ops"
        ),
        UpdateKernel("portable", reference, plain=True),
    ),
    all_finite=update.all_finite,
    native_problem=binding.problem,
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
