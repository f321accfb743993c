"""Each backend's GPU memory, and how the backend says that it has run out."""

from collections.abc import Callable

import keras

from keras_fastnorm.memory import MB

# Libraries below the backend's allocator report exhaustion under a general error type.
_SIGNS = (
    *("resource_exhausted", "out of memory", "alloc_failed", "can't allocate memory"),
    "dst tensor is not initialized",
)


def on_gpu(model: keras.Model) -> bool:
    """Whether the model trains in a memory of its own, which can run out without harm."""
    backend = keras.backend.backend()
    if backend == "torch":
        return any(variable.value.is_cuda for variable in model.weights)
    if backend == "jax":
        import jax

        return bool(jax.default_backend() != "cpu")
    return any("GPU:" in variable.value.device for variable in model.weights)


def is_exhaustion(error: Exception) -> bool:
    if isinstance(error, MemoryError):
        return True
    backend = keras.backend.backend()
    general: type[Exception] = RuntimeError
    if backend == "torch":
        import torch

        if isinstance(error, torch.cuda.OutOfMemoryError):
            return True
    elif backend == "tensorflow":
        import tensorflow as tf

        if isinstance(error, tf.errors.ResourceExhaustedError):
            return True
        general = tf.errors.OpError
    return isinstance(error, general) and any(sign in str(error).lower() for sign in _SIGNS)


def peak_during(work: Callable[[], object]) -> float:
    """The most MiB allocated on any one GPU while `work` runs.

    JAX can't reset its mark, so there it is the most so far.
    """
    backend = keras.backend.backend()
    if backend == "torch":
        import torch

        torch.cuda.reset_peak_memory_stats()
        work()
        return float(torch.cuda.max_memory_allocated() / MB)
    if backend == "jax":
        import jax

        work()
        return float(max(d.memory_stats()["peak_bytes_in_use"] for d in jax.local_devices()) / MB)
    import tensorflow as tf

    names = [device.name for device in tf.config.list_logical_devices("GPU")]
    for name in names:
        tf.config.experimental.reset_memory_stats(name)
    work()
    return float(max(tf.config.experimental.get_memory_info(name)["peak"] for name in names) / MB)


def release() -> None:
    """Empties PyTorch's cache, whose blocks were cut for another batch size."""
    if keras.backend.backend() == "torch":
        import torch

        torch.cuda.empty_cache()
