"""An optimizer's update by TensorFlow's own kernels, for GPUs.

Where a `ResourceApply*` op has Keras' formula it is used: one kernel per variable. The other rules
run Keras' own ops. Nothing is compiled, since a user who turned XLA off may not have it.
"""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from keras_fastnorm.backends.tensorflow import all_reduce, update_batch
from keras_fastnorm.backends.tensorflow.update_batch import Batch, float32
from keras_fastnorm.ops import update_rules
from keras_fastnorm.ops.update import Step

_RAW = tf.raw_ops
# A plan is the raw op, its names for the optimizer's slots, and its scalar arguments.
_Plan = tuple[Callable[..., Any], tuple[str, ...], dict[str, Any]]


def _momentum(o: Any, rate: tf.Tensor) -> _Plan:
    scalars = {"lr": rate, "momentum": float32(o.momentum), "use_nesterov": bool(o.nesterov)}
    return _RAW.ResourceApplyKerasMomentum, ("accum",), scalars


def _adam(o: Any, rate: tf.Tensor) -> _Plan:
    step, beta1, beta2 = float32(o.iterations + 1), float32(o.beta_1), float32(o.beta_2)
    scalars = {"lr": rate, "beta1": beta1, "beta2": beta2, "epsilon": float32(o.epsilon)}
    scalars |= {"beta1_power": beta1**step, "beta2_power": beta2**step}
    if o.amsgrad:
        return _RAW.ResourceApplyAdamWithAmsgrad, ("m", "v", "vhat"), scalars
    return _RAW.ResourceApplyAdam, ("m", "v"), scalars


def _descend(var: tf.Tensor, grad: tf.Tensor, lr: tf.Tensor) -> None:
    _RAW.ResourceApplyGradientDescent(var=var, alpha=lr, delta=grad)


_PLANS: dict[str, Callable[[Any, tf.Tensor], _Plan]] = {
    "sgd": lambda _, rate: (_descend, (), {"lr": rate}),
    "momentum": _momentum,
    "nesterov": _momentum,
    "adam": _adam,
    "amsgrad": _adam,
}
_WITH_PLANS = (keras.optimizers.SGD.update_step, keras.optimizers.Adam.update_step)


def forward(step: Step) -> str:
    note = update_batch.share(step, _update)
    if type(step.optimizer).update_step in _WITH_PLANS:
        return note
    return "; ".join(filter(None, (f"Keras' own ops for {type(step.optimizer).__name__}", note)))


def _update(fused: Batch, rate: Any) -> None:
    optimizer, rate = fused.optimizer, float32(rate)
    gradients = all_reduce.sum_in_packs(fused.gradients, [v.shape for v in fused.variables])
    if type(optimizer).update_step not in _WITH_PLANS:
        for gradient, variable in zip(gradients, fused.variables, strict=True):
            optimizer.update_step(gradient, update_batch.backing(variable), rate)
        return
    rule = update_rules.rule_of(optimizer)
    op, names, scalars = _PLANS[rule.kernel](optimizer, rate)
    state = fused.slot_handles(rule.slots)
    for gradient, handle, *slots in zip(gradients, fused.handles(), *state, strict=True):
        op(var=handle, grad=gradient, **dict(zip(names, slots, strict=True)), **scalars)
