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
    devices,
    functions,
    launch,
    moving,
    norm,
    norm_fused,
    norm_trial,
    profiler,
    sample_norm_trial,
    trials,
    update,
    update_fused,
    update_trial,
)
from keras_fastnorm.native import tables
from keras_fastnorm.ops import norm_reference
from keras_fastnorm.ops.conv import Conv
from keras_fastnorm.ops.kernels import Context
from keras_fastnorm.ops.norm import NormKernel
from keras_fastnorm.ops.producer import ProducerKernel, SampleNorm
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


_PRODUCERS = tables.rows(
    functions.NATIVE,
    binding.isa,
    "PyTorch",
    context.producer_obstacle,
    applies=_on_a_cpu,
    **_NATIVE,
)
_PRODUCERS[Conv] += (
    ProducerKernel(
        "framework", conv.forward, conv.applies, conv.obstacle, compiles=True, bias_is_a_pass=True
    ),
)
_PRODUCERS[SampleNorm] += (
    ProducerKernel(
        "triton",
        sample_norm_trial.forward,
        obstacle=sample_norm_trial.obstacle,
        ends_blocks=True,
        **_TRITON,
    ),
)

BACKEND = Backend(
    norms=(
        NormKernel("native", norm_fused.natively, _on_a_cpu, norm_fused.obstacle, **_NATIVE),
        NormKernel("triton", norm_fused.by_triton, obstacle=norm_trial.obstacle, **_TRITON),
        NormKernel("framework", norm.forward, obstacle=norm.obstacle),
        NormKernel("portable", norm_reference.forward, plain=True),
    ),
    producers=_PRODUCERS,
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
    no_gradients=torch.no_grad,
    compiler="torch.compile",
    eager=Eager(context.situation, context.signature, moving.Backlog, compat.clear_gradients),
    devices=devices.TorchDevices(),
    profiler=profiler.PROFILER,
)
