"""Process-wide set-up: the dtype policy and cuDNN's settings."""

import numbers
import warnings
from dataclasses import dataclass

import keras

from keras_fastnorm import cudnn, hardware
from keras_fastnorm.ops import kernels

_POLICIES = ("float32", "mixed_float16", "mixed_bfloat16", "float16", "bfloat16", "float64")


@dataclass(frozen=True)
class Settings:
    """The settings in force after `setup`. `notes` explains any that are not as requested."""

    precision: str
    persistent: bool
    conv_workspace_mb: int | None
    notes: tuple[str, ...]


def setup(
    precision: str | None = None,
    persistent: bool | None = None,
    conv_workspace_mb: int | None = None,
) -> Settings:
    """Sets the process up. Call it before building a model.

    Args:
        precision: The name of a Keras dtype policy, to make it the global one; None to leave
            that alone; or "auto" for the fastest on this hardware, unless a policy other than
            float32 is already in use.
        persistent: Whether cuDNN's batch normalization runs in its persistent mode. None
            turns it on, except in float32, where it can overflow. Affects only TensorFlow on a
            GPU. An exported `TF_USE_CUDNN_BATCHNORM_SPATIAL_PERSISTENT` wins.
        conv_workspace_mb: The most scratch memory for one cuDNN convolution, or None to leave
            it. Affects only GPUs. An exported `TF_CUDNN_WORKSPACE_LIMIT_IN_MB` wins.

    Returns:
        A record of `precision`, `persistent`, `conv_workspace_mb` and `notes`.
    """
    check_arguments(precision, persistent, conv_workspace_mb)
    notes: list[str] = []
    policy = choose_precision(precision, {keras.config.dtype_policy().name}, notes)
    if policy is not None:
        keras.config.set_dtype_policy(policy)
    name = keras.config.dtype_policy().name
    notes += configure_cudnn(persistent, conv_workspace_mb, may_overflow=name == "float32")
    return Settings(name, cudnn.persistent(), cudnn.workspace_mb(), tuple(notes))


def check_arguments(precision: object, persistent: object, conv_workspace_mb: object) -> None:
    if precision is not None and precision not in ("auto", *_POLICIES):
        raise ValueError(
            f"Expected `precision` to be 'auto', None, or one of {', '.join(_POLICIES)}. "
            f"Received: precision={precision!r}"
        )
    if persistent is not None:
        check_flag("persistent", persistent)
    whole = isinstance(conv_workspace_mb, numbers.Integral) and not isinstance(
        conv_workspace_mb, bool
    )
    if conv_workspace_mb is not None and not (whole and int(str(conv_workspace_mb)) >= 0):
        raise ValueError(
            "Expected `conv_workspace_mb` to be None or a whole number of MiB, 0 or more. "
            f"Received: conv_workspace_mb={conv_workspace_mb!r}"
        )
    kernels.forced()


def check_flag(name: str, value: object) -> None:
    if value not in (True, False):
        raise ValueError(f"Expected `{name}` to be True or False. Received: {name}={value!r}")


def configure_cudnn(
    asked: bool | None, conv_workspace_mb: int | None, may_overflow: bool
) -> list[str]:
    """Sets cuDNN's variables, and returns notes on what didn't go as asked.

    `may_overflow` means that cuDNN would get float32. TensorFlow sends that with channels first,
    the layout in which the persistent mode can overflow.
    """
    notes: list[str] = []
    is_risky = asked is None and may_overflow and hardware.is_tensorflow_on_a_gpu()
    persistent = not is_risky if asked is None else asked
    cudnn.set_persistent(persistent, by_name=asked is not None)
    if cudnn.persistent() != persistent:
        notes.append(f"The exported {cudnn.PERSISTENT} wins over persistent={asked}.")
    elif cudnn.changed_too_late(cudnn.PERSISTENT) and not is_risky:
        warn(
            notes,
            "The persistent mode can't change now: TensorFlow read it at its first fused norm. "
            "Call keras_fastnorm.setup() before any model runs, or export "
            f"{cudnn.PERSISTENT}={int(persistent)}.",
        )
    if conv_workspace_mb is not None:
        cudnn.assign(cudnn.WORKSPACE, str(conv_workspace_mb))
        if cudnn.workspace_mb() != conv_workspace_mb:
            notes.append(f"The exported {cudnn.WORKSPACE} wins over {conv_workspace_mb=}.")
        elif cudnn.changed_too_late(cudnn.WORKSPACE):
            warn(
                notes,
                "conv_workspace_mb can't change now: TensorFlow read it at its first convolution. "
                "Call keras_fastnorm.setup() before any model runs, or export "
                f"{cudnn.WORKSPACE}={conv_workspace_mb}.",
            )
    return notes


def choose_precision(
    precision: str | None, in_use: set[str], notes: list[str], model: keras.Model | None = None
) -> str | None:
    """The policy to switch to, or None to change nothing."""
    if precision == "auto":
        if others := sorted(in_use - {"float32"}):
            notes.append(f"The precision is left alone, since {others[0]} is already in use.")
            return None
        return hardware.best_precision(model)
    if precision in ("float16", "mixed_float16") and not hardware.is_on_a_gpu(model):
        warn(
            notes,
            f"{precision} works on a CPU, but is much slower there than float32. "
            'Use precision="auto" to get the fastest for this machine.',
        )
    return precision


def warn(notes: list[str], message: str) -> None:
    notes.append(message)
    warnings.warn(message, stacklevel=4)
