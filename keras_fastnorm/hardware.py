"""What this machine is, and what it computes quickly."""

import os
import platform
from pathlib import Path

import keras


def _gpus() -> list[tuple[str, tuple[int, ...]]]:
    """The name and compute capability of each GPU that the backend may use."""
    backend = keras.backend.backend()
    if backend == "torch":
        import torch

        cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
        return [(card.name, (card.major, card.minor)) for card in cards]
    if backend == "jax":
        import jax

        devices = [device for device in jax.local_devices() if device.platform == "gpu"]
        versions = (str(getattr(d, "compute_capability", "")).split(".") for d in devices)
        numbers = [tuple(int(part) for part in parts if part.isdigit()) for parts in versions]
        return [(d.device_kind, number) for d, number in zip(devices, numbers, strict=True)]
    if backend != "tensorflow":
        return []
    import tensorflow as tf

    # Neither call initializes the devices, so the user can still configure them.
    details = map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU"))
    return [
        (d.get("device_name", "GPU"), tuple(d.get("compute_capability") or ())) for d in details
    ]


def gpu_capabilities() -> list[tuple[int, ...]]:
    return [capability for _, capability in _gpus()]


def has_gpu() -> bool:
    return bool(gpu_capabilities())


def gpu_name() -> str:
    return ", ".join(name for name, _ in _gpus())


def _cpu_field(name: str) -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return ""
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(name)), "")


def cpu_flags() -> set[str]:
    return set(_cpu_field("flags").split())


def cores() -> int:
    """Those that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cpu_name() -> str:
    return f"{_cpu_field('model name') or platform.machine()}, {cores()} cores"


def onednn_is_on() -> bool:
    from keras_fastnorm.compat import tf_api

    return tf_api.onednn_is_on()


def best_precision() -> str:
    if gpus := gpu_capabilities():
        tensor_cores = all(capability >= (7, 0) for capability in gpus)
        return "mixed_float16" if tensor_cores else "float32"
    backend = keras.backend.backend()
    # TensorFlow reaches these instructions only through oneDNN, which is on by default with them.
    off = os.environ.get("TF_ENABLE_ONEDNN_OPTS", "1").lower() in ("0", "false")
    reaches = backend == "torch" or (backend == "tensorflow" and not off)
    return "mixed_bfloat16" if reaches and cpu_flags() & {"avx512_bf16", "amx_bf16"} else "float32"
