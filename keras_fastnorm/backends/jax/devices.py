"""JAX's devices and their memory."""

from collections.abc import Callable
from typing import Any

import jax
import keras

from keras_fastnorm.backends.base import Devices, Snapshots
from keras_fastnorm.compat import keras_api


class JaxDevices(Devices):
    general_errors = (RuntimeError, ValueError)

    def gpus(self) -> list[tuple[str, tuple[int, ...]]]:
        devices = [device for device in jax.local_devices() if device.platform == "gpu"]
        versions = (str(getattr(d, "compute_capability", "")).split(".") for d in devices)
        numbers = [tuple(int(part) for part in parts if part.isdigit()) for parts in versions]
        return [(d.device_kind, number) for d, number in zip(devices, numbers, strict=True)]

    def on_gpu(self, model: keras.Model) -> bool:
        arrays = [x for x in keras_api.values_of(model.weights) if isinstance(x, jax.Array)]
        platforms = {device.platform for x in arrays for device in x.sharding.device_set}
        return bool((platforms or {jax.default_backend()}) - {"cpu"})

    def spans_processes(self, model: keras.Model) -> bool:
        return bool(jax.process_count() > 1)

    def peak_during(self, work: Callable[[], object]) -> float:
        """JAX can't reset its peak counter, so this is the peak since the process began."""
        work()
        peaks = (device.memory_stats()["peak_bytes_in_use"] for device in jax.local_devices())
        return float(max(peaks) / 2**20)


class JaxSnapshots(Snapshots):
    def traced(self, function: Callable[..., Any]) -> Any:
        return jax.jit(function)
