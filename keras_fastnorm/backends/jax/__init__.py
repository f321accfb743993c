"""JAX: our kernels on a CPU, and elsewhere plain ops, which XLA fuses."""

from typing import Any

from keras_fastnorm.backends.base import Backend
from keras_fastnorm.backends.jax import binding, devices, native, norm
from keras_fastnorm.ops import norm_reference
from keras_fastnorm.ops.conv import ConvKernel
from keras_fastnorm.ops.norm import NormKernel

_NATIVE: dict[str, Any] = {"cpu_only": True, "compiles": True, "unavailable": binding.problem}

BACKEND = Backend(
    norms=(
        NormKernel("native", native.norm, obstacle=native.obstacle_for_norm, **_NATIVE),
        NormKernel("portable", norm.forward, norm.applies, plain=True),
        NormKernel("portable", norm_reference.forward, plain=True),
    ),
    convolutions=(
        ConvKernel(
            "native",
            native.conv,
            lambda conv, around: conv.depthwise or around.differentiated,
            native.obstacle_for_conv,
            **_NATIVE,
        ),
    ),
    native_problem=binding.problem,
    context=devices.context,
    devices=devices.JaxDevices(),
)
