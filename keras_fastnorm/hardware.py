"""What this machine is, and what it computes quickly."""

import platform
from pathlib import Path

import keras

from keras_fastnorm.backends import BACKEND
from keras_fastnorm.cgroups import cores
from keras_fastnorm.native import trials


def gpu_capabilities() -> list[tuple[int, ...]]:
    return [capability for _, capability in BACKEND.devices.gpus()]


def has_gpu() -> bool:
    return bool(gpu_capabilities())


def is_tensorflow_on_a_gpu() -> bool:
    """In this setup Keras turns XLA on by default, unless a strategy is in use."""
    return keras.backend.backend() == "tensorflow" and has_gpu()


def gpu_name() -> str:
    return ", ".join(name for name, _ in BACKEND.devices.gpus())


def _cpu_field(name: str) -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return ""
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(name)), "")


def cpu_flags() -> set[str]:
    return set(_cpu_field("flags").split())


def cpu_name() -> str:
    return f"{_cpu_field('model name') or platform.machine()}, {cores()} cores"


def onednn_is_on() -> bool | None:
    return BACKEND.devices.onednn_is_on()


def is_on_a_gpu(model: keras.Model | None) -> bool:
    """Whether the model runs on a GPU. With None, whether a new model would."""
    return has_gpu() and (model is None or BACKEND.devices.on_gpu(model))


def best_precision(model: keras.Model | None = None) -> str:
    """The fastest dtype policy on the model's device."""
    if is_on_a_gpu(model):
        oldest = min(gpu_capabilities())
        if oldest >= (8, 0):
            return "mixed_bfloat16"
        return "mixed_float16" if oldest >= (7, 0) else "float32"
    fast = BACKEND.devices.uses_cpu_bfloat16() and cpu_flags() & {"avx512_bf16", "amx_bf16"}
    # Our bfloat16 matrix product runs only in a converted model, so a global policy can't use it.
    return "mixed_bfloat16" if fast or (model is not None and trials.bfloat16_tile()) else "float32"
