"""JAX: our kernels on a CPU, and elsewhere plain ops, which XLA fuses."""

from keras_fastnorm.backends.base import Backend
from keras_fastnorm.backends.jax import batch_norm, binding, context, derivatives, devices, profiler
from keras_fastnorm.native import kernels, library
from keras_fastnorm.ops import portable
from keras_fastnorm.ops.batch_norm import BatchNorm
from keras_fastnorm.ops.kernels import Kernel, joined

_NATIVE = kernels.table(
    *(derivatives.apply, binding.run, lambda: library.require().isa, ""),
    unsupported=context.unsupported,
    unavailable=binding.problem,
    cpu_only=True,
    compiles=True,
)
_OWN_FORM = {BatchNorm: [Kernel("portable", batch_norm.forward, batch_norm.applies, plain=True)]}

BACKEND = Backend(
    kernels=joined(_NATIVE, _OWN_FORM, portable.table(derivatives.with_gradient)),
    pullback=binding.pullback,
    native_problem=binding.problem,
    context=context.context,
    learning=context.learning,
    stand_in=context.stand_in,
    names_ops=lambda: True,
    devices=devices.JaxDevices(),
    profiler=profiler.JaxProfiler(),
    snapshots=devices.JaxSnapshots(),
)
