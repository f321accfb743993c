"""What PyTorch is doing around a call."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import has_static_value

from keras_fastnorm.backends.torch import compat, dropout
from keras_fastnorm.backends.torch.triton import launch
from keras_fastnorm.compat import keras_api
from keras_fastnorm.graph.types import Node
from keras_fastnorm.ops.attention import Attention
from keras_fastnorm.ops.batch_norm import BatchNorm
from keras_fastnorm.ops.kernels import Context
from keras_fastnorm.ops.tensors import Shape

ORDINARY = (torch.Tensor, torch.nn.Parameter)


def context(inputs: Sequence[Any], training: bool) -> Context:
    tensors = [x for x in keras_api.values_of(inputs) if x is not None]
    device = tensors[0].device if tensors else torch.device(keras_api.default_device())
    compiles, observed, unusual = torch.compiler.is_compiling(), "", ""
    if torch.compiler.is_exporting() or torch.jit.is_tracing():
        observed = "it is being exported"
    elif not compiles and compat.has_modes():
        observed = "a dispatch mode or a tracer sees its ops"
    if not compiles and compat.is_transformed():
        unusual = "it runs under torch.func or forward-mode differentiation"
    elif [x for x in tensors if x.__class__ not in ORDINARY]:
        unusual = "a tensor is of a subclass"
    elif [x for x in tensors if x.device != device]:
        unusual = "its tensors are on several devices"
    is_eager = not compiles and not compat.is_under_dynamo()
    deterministic = torch.are_deterministic_algorithms_enabled()
    return Context(
        compiled="" if is_eager else "compiled by torch.compile",
        observed=observed,
        on_cpu=device.type == "cpu",
        differentiated=torch.is_grad_enabled(),
        recomputes=is_eager,  # a compiler chooses for itself what to keep
        device=str(device),
        unusual=unusual,
        state=(compat.is_autocasting(), deterministic, is_eager and is_capturing(), launch.failure),
        generator=dropout.GENERATOR if is_eager else None,
    )


def learning(inputs: Sequence[Any]) -> tuple[bool, ...]:
    if not torch.is_grad_enabled():
        return (False,) * len(inputs)
    return tuple([x.requires_grad for x in keras_api.values_of(inputs)])


def shape_of(x: torch.Tensor) -> Shape | None:
    if x.layout != torch.strided or x.is_nested:
        return None
    if torch.compiler.is_compiling():
        return tuple([int(n) if has_static_value(n) else None for n in x.shape])
    return tuple([n if n.__class__ is int else None for n in x.shape])


def stand_in(shape: Shape, dtype: str) -> Any:
    if None in shape or compat.has_modes():
        return None
    return torch.empty(shape, dtype=getattr(torch, dtype), device="meta")


def watcher_of_all() -> str:
    if compat.is_autocasting():
        return "runs under torch.autocast"
    return "has a hook" if compat.are_all_hooked() else ""


def unsupported(node: Node, here: Context) -> str:
    """Why this node must run Keras' own ops in this context, or an empty string."""
    if getattr(node.op, "synchronized", False):
        return "synchronized across replicas"
    if here.compiled and isinstance(node.op, Attention):
        return here.compiled  # the compiler has its own fused attention
    if compat.is_autocasting() and not isinstance(node.op, BatchNorm):
        return "torch.autocast is on"
    return "an empty batch" if 0 in node.inputs[0].shape else here.unusual


def is_capturing() -> bool:
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
