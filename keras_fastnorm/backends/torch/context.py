"""What PyTorch is doing around a call."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from keras_fastnorm.backends.torch import compat, launch, profiler
from keras_fastnorm.compat import keras_api
from keras_fastnorm.ops.kernels import Context
from keras_fastnorm.ops.producer import Producer

ORDINARY = (torch.Tensor, torch.nn.Parameter)


def context(operands: Sequence[Any], training: bool) -> Context:
    exported = torch.compiler.is_exporting() or torch.jit.is_tracing()
    return Context(
        "compiled by torch.compile" if torch.compiler.is_compiling() else "",
        "it is being exported" if exported else "",
        on_cpu=device_of(operands[0]).type == "cpu",
        differentiated=torch.is_grad_enabled(),
    )


def device_of(operand: Any) -> torch.device:
    """For a stand-in, it is where Keras would put a tensor."""
    (value,) = keras_api.values_of([operand])
    return value.device if torch.is_tensor(value) else torch.device(keras_api.default_device())


def obstacle(operands: Sequence[Any]) -> str:
    """What only Keras' own ops can be trusted with. Stand-ins and `None`s pass."""
    if not torch.compiler.is_compiling() and compat.is_transformed():
        return "it runs under torch.func or forward-mode differentiation"
    tensors = [x for x in keras_api.values_of(operands) if torch.is_tensor(x)]
    if any(type(x) not in ORDINARY for x in tensors):
        return "a tensor is of a subclass"
    return "its tensors are on several devices" if len({x.device for x in tensors}) > 1 else ""


def producer_obstacle(spec: Producer) -> str:
    if compat.is_autocasting():
        return "torch.autocast is on"
    if 0 in spec.x.shape:
        return "an empty batch"
    weights = [
        getattr(spec, name, None) for name in ("kernel", "pointwise", "bias", "gamma", "beta")
    ]
    return obstacle([spec.x, spec.other, spec.residual, *weights])


def is_capturing() -> bool:
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def situation() -> Hashable:
    if compat.is_under_dynamo() or torch.jit.is_tracing():
        return None
    # A replayed block opens no scope, so the profiler couldn't name its layer.
    if compat.is_transformed() or compat.is_autocasting() or profiler.PROFILER.is_on:
        return None
    deterministic = torch.are_deterministic_algorithms_enabled()
    return (
        torch.is_grad_enabled(),
        deterministic,
        is_capturing(),
        keras_api.default_device(),
        launch.failure,
    )


def signature(x: Any) -> Hashable:
    return None if x is None else (x.__class__, x.shape, x.dtype, x.device, x.layout)
