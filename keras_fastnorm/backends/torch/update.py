"""An optimizer's update by PyTorch's fused and `foreach` ops.

Adam takes one fused pass. Lamb, which Keras runs one variable at a time, takes `foreach` ops. Keras
already uses `foreach` ops for the other rules.
"""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import torch

from keras_fastnorm.backends.torch import compat
from keras_fastnorm.backends.torch.context import ORDINARY
from keras_fastnorm.compat import keras_api, optimizer_api
from keras_fastnorm.ops import update_rules
from keras_fastnorm.ops.kernels import Context
from keras_fastnorm.ops.update import Step, own_update
from keras_fastnorm.ops.update_rules import Rule

Tensors = list[torch.Tensor]


def _adam(o: Any, rule: Rule, rate: Any, w: Tensors, g: Tensors, state: list[Tensors]) -> None:
    step_size = rule.coefficients(rate)[-1]  # includes both of Keras' bias corrections
    compat.uncorrected_adam(w, g, state, step_size, o.beta_1, o.beta_2, o.epsilon)


def _lamb(o: Any, rule: Rule, rate: Any, w: Tensors, g: Tensors, state: list[Tensors]) -> None:
    each, (m, v) = compat.foreach, state
    rate_1, rate_2, epsilon, correction_1, correction_2 = rule.coefficients(rate)
    each.lerp_(m, g, rate_1)
    each.mul_(v, 1 - rate_2)
    each.addcmul_(v, g, g, rate_2)
    u = each.div(v, correction_2)
    each.sqrt_(u)
    each.add_(u, epsilon)
    each.mul_(u, correction_1)
    u = each.div(m, u)
    weights, directions = (torch.stack(each.norm(tensors)) for tensors in (w, u))
    trust = torch.where((weights > 0) & (directions > 0), weights / directions, 1.0)
    each.mul_(u, list((rate * trust).unbind()))
    each.sub_(w, u)


# Keyed by `update_step`, so that subclasses that inherit it are found too.
_UPDATES: dict[Any, Callable[..., None]] = {
    keras.optimizers.Adam.update_step: _adam,
    keras.optimizers.Lamb.update_step: _lamb,
}


def applies(step: Step, _: Context) -> bool:
    return type(step.optimizer).update_step in _UPDATES


def forward(step: Step) -> str:
    optimizer, rate = step.optimizer, keras.ops.cast(step.rate, "float32")
    rule = update_rules.rule_of(optimizer)
    state = state_of(optimizer, rule.slots, step.variables)
    with torch.no_grad():
        dense = list(map(torch.Tensor.contiguous, step.gradients))
        update = _UPDATES[type(optimizer).update_step]
        update(optimizer, rule, rate, keras_api.values_of(step.variables), dense, state)
    return ""


def foreach_unsupported(step: Step, _: Context) -> str:
    name, batched = type(step.optimizer).__name__, optimizer_api.has_foreach_update(step.optimizer)
    return own_update(step) or ("" if batched else f"Keras has no foreach ops for {name}")


def state_of(optimizer: Any, slots: Sequence[str], variables: Sequence[Any]) -> list[Tensors]:
    indices = optimizer_api.indices_of(optimizer, variables)
    return [keras_api.values_of(optimizer_api.slots(optimizer, name, indices)) for name in slots]


def unsupported(step: Step, _: Context) -> str:
    if (reason := own_update(step)) or not step.variables:
        return reason
    return "a variable is listed twice" if has_repeats(step) else unsupported_tensors(step)


def has_repeats(step: Step) -> bool:
    return len(set(map(id, step.variables))) < len(step.variables)


def unsupported_tensors(step: Step) -> str:
    """Why the step can't be fused. It is never split: Keras takes its dtype from one variable."""
    weights = keras_api.values_of(step.variables)
    if weights[0].device.type not in ("cpu", "cuda"):
        return f"no fused ops on {weights[0].device.type}"
    plain = _are_plain(step.gradients, weights)
    return "" if plain else "not all its tensors are dense float32, alike in shape, on one device"


def _are_plain(gradients: Sequence[Any], weights: Tensors) -> bool:
    plain = (torch.float32, torch.strided, weights[0].device)
    fits = [
        type(g) in ORDINARY
        and type(w) in ORDINARY
        and (g.dtype, g.layout, g.device) == (w.dtype, w.layout, w.device) == plain
        and g.shape == w.shape
        and w.is_contiguous()
        for g, w in zip(gradients, weights, strict=True)
    ]
    return all(fits)


def all_finite(gradients: Sequence[Any], stock: Callable[[Sequence[Any]], Any]) -> Any:
    """Whether all gradients are finite, in a few launches. Keras takes several for each."""
    given = [g for g in gradients if g is not None and 0 not in g.shape]
    if not given or torch.compiler.is_compiling() or not _are_plain(given, given):
        return stock(gradients)
    largest = compat.foreach.norm(given, torch.inf)
    return torch.stack(largest).max() < torch.inf
