"""What this machine computes quickly."""

import os
from pathlib import Path

import keras


def gpu_capabilities() -> list[tuple[int, ...]]:
    """The compute capability of each GPU that the backend may use; empty where it has none."""
    if keras.backend.backend() != "tensorflow":
        return []
    import tensorflow as tf

    # Neither call initializes the devices, so the user can still configure them.
    details = map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU"))
    return [tuple(entry.get("compute_capability") or ()) for entry in details]


def cpu_flags() -> set[str]:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return set()
    return next((set(line.split()) for line in lines if line.startswith("flags")), set())


def best_precision() -> str:
    if gpus := gpu_capabilities():
        tensor_cores = all(capability >= (7, 0) for capability in gpus)
        return "mixed_float16" if tensor_cores else "float32"
    # TensorFlow reaches these instructions only through oneDNN, which is on by default with them.
    onednn = os.environ.get("TF_ENABLE_ONEDNN_OPTS", "1").lower() not in ("0", "false")
    return "mixed_bfloat16" if onednn and cpu_flags() & {"avx512_bf16", "amx_bf16"} else "float32"
