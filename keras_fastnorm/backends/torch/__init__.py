"""PyTorch: our native kernels on a CPU, our Triton kernels on a GPU, or its own fused ops."""

from functools import partial
from typing import Any

import torch

from keras_fastnorm.backends.base import Backend
from keras_fastnorm.backends.torch import (
    batch_norm,
    binding,
    compat,
    context,
    conv,
    devices,
    functions,
    moving_average,
    profiler,
    update,
    update_fused,
)
from keras_fastnorm.backends.torch.triton import kernels as triton
from keras_fastnorm.backends.torch.triton import launch, norm_trials, trials, update_trial
from keras_fastnorm.native import kernels as native
from keras_fastnorm.ops import portable, tensors
from keras_fastnorm.ops.batch_norm import BatchNorm
from keras_fastnorm.ops.cancelled_bias import CancelledBiases
from keras_fastnorm.ops.conv import Conv
from keras_fastnorm.ops.copy import Copy
from keras_fastnorm.ops.kernels import Context, Kernel, joined
from keras_fastnorm.ops.moving_average import MovingAverage
from keras_fastnorm.ops.sample_norm import SampleNorm
from keras_fastnorm.ops.update import UpdateKernel, reference

_NATIVE: dict[str, Any] = {"unavailable": binding.problem, "compiles": True, "cpu_only": True}
_TRITON: dict[str, Any] = {
    "applies": trials.applies,
    "unavailable": launch.unavailable,
    "compiles": True,
}
NATIVE_RUNS = functions.runs_of("native", binding.call)
tensors.note_dtypes(
    {getattr(torch, name): name for name in ("float32", "float16", "bfloat16", "bool")}
)


def _run_natively(launch: Any, after: Any = ()) -> list[Any]:
    return NATIVE_RUNS[compat.is_under_dynamo()](launch)


def _on_a_cpu(work: Any, here: Context) -> bool:
    """Keeps GPU tensors from the native update kernel, even when the native route is forced."""
    return here.on_cpu


def _is_eager(work: Any, here: Context) -> bool:
    return not (here.compiled or here.observed or here.unusual)


_KERNELS = joined(
    native.table(
        *(partial(functions.apply, NATIVE_RUNS), _run_natively, binding.isa, "PyTorch"),
        unsupported=context.unsupported,
        **_NATIVE,
    ),
    {
        BatchNorm: [
            Kernel("triton", triton.batch_norm, unsupported=norm_trials.unsupported, **_TRITON),
            Kernel("framework", batch_norm.forward, unsupported=batch_norm.unsupported),
        ],
        SampleNorm: [
            Kernel("triton", triton.apply, unsupported=norm_trials.unsupported, **_TRITON)
        ],
        Conv: [Kernel("framework", conv.forward, conv.applies, context.unsupported, compiles=True)],
        MovingAverage: [Kernel("framework", moving_average.forward, compiles=True)],
        CancelledBiases: [Kernel("framework", batch_norm.cancelled_biases, _is_eager)],
        Copy: [Kernel("framework", lambda op, x: [compat.lazy_copy(x)], _is_eager)],
    },
    portable.table(functions.with_gradient),
)

BACKEND = Backend(
    kernels=_KERNELS,
    updates=(
        UpdateKernel(
            "native",
            partial(update_fused.forward, True),
            _on_a_cpu,
            update_fused.unsupported,
            whole_step=partial(update_fused.whole_step, True),
            **_NATIVE,
        ),
        UpdateKernel(
            "triton",
            partial(update_fused.forward, False),
            unsupported=update_trial.unsupported,
            whole_step=partial(update_fused.whole_step, False),
            **_TRITON,
        ),
        UpdateKernel("framework", update.forward, update.applies, update.unsupported),
        UpdateKernel(
            "framework",
            reference,
            unsupported=update.foreach_unsupported,
            note="Keras' own foreach ops",
        ),
        UpdateKernel("portable", reference, plain=True),
    ),
    pullback=functions.pullback,
    all_finite=update.all_finite,
    native_problem=binding.problem,
    facts=trials.facts,
    context=context.context,
    learning=context.learning,
    shape_of=context.shape_of,
    stand_in=context.stand_in,
    names_ops=lambda: profiler.PROFILER.is_on,
    is_compiling=torch.compiler.is_compiling,
    reads_python=compat.is_under_dynamo,
    constant=compat.constant,
    is_hooked=compat.is_hooked,
    watcher_of_all=context.watcher_of_all,
    no_gradients=torch.no_grad,
    clear_gradients=compat.clear_gradients,
    compiler="torch.compile",
    changes_in_place=True,
    devices=devices.TorchDevices(),
    profiler=profiler.PROFILER,
    snapshots=devices.TorchSnapshots(),
)
