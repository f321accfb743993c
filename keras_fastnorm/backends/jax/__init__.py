"""JAX: our kernels on a CPU, and elsewhere plain ops, which XLA fuses."""

from typing import Any

from keras_fastnorm.backends.base import Backend
from keras_fastnorm.backends.jax import binding, derivatives, devices, native, norm, profiler
from keras_fastnorm.native import library, tables
from keras_fastnorm.ops import norm_reference
from keras_fastnorm.ops.norm import NormKernel

_NATIVE: dict[str, Any] = {"cpu_only": True, "compiles": True, "unavailable": binding.problem}

BACKEND = Backend(
    norms=(
        NormKernel("native", native.norm, obstacle=native.obstacle_for_norm, **_NATIVE),
        NormKernel("portable", norm.forward, norm.applies, plain=True),
        NormKernel("portable", norm_reference.forward, plain=True),
    ),
    producers=tables.rows(
        derivatives.BINDING, lambda: library.require().isa, "", native.obstacle, **_NATIVE
    ),
    native_problem=binding.problem,
    context=devices.context,
    prunes=lambda: True,
    devices=devices.JaxDevices(),
    profiler=profiler.JaxProfiler(),
)
