"""JAX's devices and their memory."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import keras

from keras_fastnorm.backends.base import Devices
from keras_fastnorm.ops.kernels import Context


def context(operands: Sequence[Any], training: bool) -> Context:
    """A guess at the platform, which only lowering knows. A wrong one costs only speed."""
    chosen = jax.config.jax_default_device or jax.default_backend()
    return Context(on_cpu=getattr(chosen, "platform", chosen) == "cpu", differentiated=training)


class JaxDevices(Devices):
    general_errors = (RuntimeError, ValueError)

    def gpus(self) -> list[tuple[str, tuple[int, ...]]]:
        devices = [device for device in jax.local_devices() if device.platform == "gpu"]
        versions = (str(getattr(d, "compute_capability", "")).split(".") for d in devices)
        numbers = [tuple(int(part) for part in parts if part.isdigit()) for parts in versions]
        return [(d.device_kind, number) for d, number in zip(devices, numbers, strict=True)]

    def on_gpu(self, model: keras.Model) -> bool:
        return bool(jax.default_backend() != "cpu")

    def peak_during(self, work: Callable[[], object]) -> float:
        """JAX can't reset its mark, so this is the most so far."""
        work()
        peaks = (device.memory_stats()["peak_bytes_in_use"] for device in jax.local_devices())
        return float(max(peaks) / 2**20)
