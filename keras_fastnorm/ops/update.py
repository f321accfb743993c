"""What an optimizer's kernels are given, and their reference: the optimizer's own update."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras

from keras_fastnorm.compat import keras_api, optimizer_api
from keras_fastnorm.ops import update_rules
from keras_fastnorm.ops.kernels import Kernel
from keras_fastnorm.patching import undo_log


class LossScale(NamedTuple):
    value: Any
    unscale: Callable[[Any], Any]  # unscales one gradient as Keras would


class Step(NamedTuple):
    optimizer: keras.Optimizer
    gradients: Sequence[Any] = ()
    variables: Sequence[Any] = ()
    rate: Any = 1.0
    loss_scale: LossScale | None = None  # if the gradients are still scaled


@dataclass(frozen=True)
class UpdateKernel(Kernel):
    """`forward` all-reduces and updates, and returns a note on what it left to Keras."""

    # Also unscales, clips, decays and averages. Gives None, having done nothing, if it can't.
    whole_step: Callable[[Step], str | None] | None = None


def reference(step: Step) -> str:
    undo_log.stock(step.optimizer, optimizer_api.UPDATE)(step.gradients, step.variables, step.rate)
    return ""


def clipping_of(optimizer: keras.Optimizer) -> tuple[str, float]:
    """The optimizer's kind of gradient clipping, as the kernels name it, and its limit."""
    options = (
        ("norm", optimizer.clipnorm),
        ("global_norm", optimizer.global_clipnorm),
        ("value", optimizer.clipvalue),
    )
    for name, limit in options:
        if limit and limit > 0:
            return name, limit
    return "none", 0.0


def overridden(optimizer: keras.Optimizer, methods: Sequence[str]) -> str:
    """The first of these methods that is not Keras' own, nor one of our hooks."""
    for name in methods:
        method = getattr(type(optimizer), name, None)
        if undo_log.is_foreign(optimizer, name) or (method and not keras_api.is_stock(method)):
            return name
    return ""


def own_update(step: Step) -> str:
    """Why the optimizer must run its own update, or an empty string."""
    name = type(step.optimizer).__name__
    if method := overridden(step.optimizer, optimizer_api.UPDATE_METHODS):
        return f"{name} has its own {method}"
    if not update_rules.has_rule(step.optimizer):
        return f"no kernel for {name}"
    return "a stateless scope" if keras_api.in_stateless_scope() else ""
