"""TensorFlow: our kernels on a CPU, and cuDNN's on a GPU."""

import tensorflow as tf

from keras_fastnorm.backends.base import Backend
from keras_fastnorm.backends.tensorflow import (
    binding,
    calls,
    compat,
    context,
    devices,
    profiler,
    tables,
)

BACKEND = Backend(
    kernels=tables.KERNELS,
    updates=tables.UPDATES,
    pullback=calls.pullback,
    all_finite=tables.all_finite,
    native_problem=binding.problem,
    context=context.context,
    learning=context.learning,
    shape_of=context.shape_of,
    stand_in=tf.TensorSpec,
    trace=compat.innermost_function,
    names_ops=context.is_tracing,
    as_users_code=context.as_users_code,
    keeps_traces=True,
    devices=devices.TensorFlowDevices(),
    profiler=profiler.TensorFlowProfiler(),
    snapshots=devices.TensorFlowSnapshots(),
)
