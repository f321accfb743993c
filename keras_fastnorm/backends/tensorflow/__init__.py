"""TensorFlow: our kernels on a CPU, and cuDNN's on a GPU."""

from keras_fastnorm.backends.base import Backend
from keras_fastnorm.backends.tensorflow import binding, compat, context, devices, profiler, tables

BACKEND = Backend(
    norms=tables.NORMS,
    producers=tables.PRODUCERS,
    updates=tables.UPDATES,
    all_finite=tables.all_finite,
    native_problem=binding.problem,
    context=context.context,
    is_traced=context.in_this_trace,
    prunes=context.is_tracing,
    is_taped=compat.is_taped,
    keeps_traces=True,
    devices=devices.TensorFlowDevices(),
    profiler=profiler.TensorFlowProfiler(),
)
