"""An optimizer's update by PyTorch's fused and `foreach` ops.

Adam takes one fused pass. Lamb, which Keras runs one variable at a time, takes `foreach` ops.
For the other rules Keras' own code already does.
"""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import torch

from keras_fastnorm.backends.torch import compat
from keras_fastnorm.compat import optimizer_api
from keras_fastnorm.ops import update_rules
from keras_fastnorm.ops.kernels import Context
from keras_fastnorm.ops.update import Step, fused_obstacle
from keras_fastnorm.ops.update_rules import Rule

Tensors = list[torch.Tensor]


def _adam(o: Any, rule: Rule, rate: Any, w: Tensors, g: Tensors, state: list[Tensors]) -> None:
    step_size = rule.coefficients[-1]  # with both corrections in it, as Keras has them
    compat.uncorrected_adam(w, g, state, step_size, o.beta_1, o.beta_2, o.epsilon)


def _lamb(o: Any, rule: Rule, rate: Any, w: Tensors, g: Tensors, state: list[Tensors]) -> None:
    each, (m, v) = compat.foreach, state
    rate_1, rate_2, epsilon, correction_1, correction_2 = rule.coefficients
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


# Keyed as `update_rules` is.
_UPDATES: dict[Any, Callable[..., None]] = {
    keras.optimizers.Adam.update_step: _adam,
    keras.optimizers.Lamb.update_step: _lamb,
}


def applies(step: Step, _: Context) -> bool:
    return type(step.optimizer).update_step in _UPDATES


def forward(step: Step) -> str:
    optimizer, rate = step.optimizer, keras.ops.cast(step.rate, "float32")
    rule = update_rules.rule_of(optimizer, rate)
    indices = [optimizer_api.index_of(optimizer, variable) for variable in step.variables]
    state = [_values(optimizer_api.slots(optimizer, name, indices)) for name in rule.slots]
    with torch.no_grad():
        dense = [gradient.contiguous() for gradient in step.gradients]
        update = _UPDATES[type(optimizer).update_step]
        update(optimizer, rule, rate, _values(step.variables), dense, state)
    return ""


def foreach_obstacle(step: Step, _: Context) -> str:
    name, batched = type(step.optimizer).__name__, optimizer_api.has_foreach_update(step.optimizer)
    return fused_obstacle(step) or ("" if batched else f"Keras has no foreach ops for {name}")


def _values(variables: Sequence[keras.Variable]) -> Tensors:
    return [variable.value for variable in variables]


def obstacle(step: Step, _: Context) -> str:
    gradients, variables = step.gradients, step.variables
    if (reason := fused_obstacle(step)) or not variables:
        return reason
    if len(set(map(id, variables))) < len(variables):
        return "a variable is listed twice"
    weights = _values(variables)
    device = weights[0].device
    if device.type not in ("cpu", "cuda"):
        return f"no fused ops on {device.type}"
    for g, w in zip(gradients, weights, strict=True):
        if not (_is_plain(g, device) and _is_plain(w, device) and w.is_contiguous()):
            return "not all are dense float32 tensors on one device"
        if g.shape != w.shape:
            return "a gradient broadcasts"
    return ""


def _is_plain(x: Any, device: torch.device) -> bool:
    ordinary = type(x) in (torch.Tensor, torch.nn.Parameter)
    return ordinary and (x.dtype, x.layout, x.device) == (torch.float32, torch.strided, device)
