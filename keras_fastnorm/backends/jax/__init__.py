"""JAX: plain ops, which XLA fuses."""

from keras_fastnorm.backends.base import NO_OTHER, Backend
from keras_fastnorm.backends.jax import devices, norm
from keras_fastnorm.ops.norm import NormKernel

BACKEND = Backend(
    norms=(
        NormKernel("portable", norm.forward, norm.applies, plain=True, note=NO_OTHER),
        *Backend.norms,
    ),
    devices=devices.JaxDevices(),
)
