"""Chooses the reference that tests judge by: Keras' own layers, in float64 wherever it can."""

import contextlib
from unittest import mock

import keras

# What `conftest.py` undoes after each test.
changes = contextlib.ExitStack()


@contextlib.contextmanager
def reference():
    """Layers that are made inside compute in the widest dtype that this Keras has."""
    policy = keras.config.dtype_policy()
    keras.config.set_dtype_policy("float64" if _allow_float64() else "float32")
    try:
        yield
    finally:
        keras.config.set_dtype_policy(policy)


def gradients_of(layer):
    """A scope for JAX, some of whose gradient rules are otherwise narrowed to float32."""
    import jax

    return jax.enable_x64(True) if layer.compute_dtype == "float64" else contextlib.nullcontext()


def with_usual_draws(dropout):
    """A mask follows that scope on JAX, and on PyTorch the layout that a convolution has left."""
    call = dropout.call
    if keras.backend.backend() == "jax":
        import jax

        vars(dropout)["call"] = jax.enable_x64(False)(call)
    elif keras.backend.backend() == "torch":
        vars(dropout)["call"] = lambda x, training=False: call(x.contiguous(), training)
    return dropout


def _allow_float64():
    backend = keras.backend.backend()
    if backend == "tensorflow" or not hasattr(keras.config, "set_x64_mode"):
        return backend == "tensorflow"
    if keras.config.x64_mode() == "off":
        changes.callback(keras.config.set_x64_mode, "off")
        if backend == "jax":
            import jax

            changes.callback(jax.config.update, "jax_explicit_x64_dtypes", "warn")
        else:
            for name in (f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)):
                changes.enter_context(mock.patch(f"torch.nn.functional.{name}", _plain(name)))
        keras.config.set_x64_mode("explicit_x64")
    return True


def _plain(name):
    """In float64, the gradients of PyTorch's convolutions fail on some channels-last shapes."""
    import torch

    def convolve(x, weight, *args, **kwargs):
        if x.dtype == torch.float64:
            x, weight = (t.clone(memory_format=torch.contiguous_format) for t in (x, weight))
        return getattr(torch, name)(x, weight, *args, **kwargs)

    return convolve
