"""An optimizer's step by our own kernels: one op for all variables."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_fastnorm.backends.tensorflow import all_reduce, binding, context, update_batch
from keras_fastnorm.backends.tensorflow.update_batch import Batch, float32
from keras_fastnorm.compat import optimizer_api
from keras_fastnorm.ops import update_rules
from keras_fastnorm.ops.update import Step, clipping_of


def forward(step: Step) -> str:
    return update_batch.share(step, _update, update_batch.takes_slices(step.optimizer))


def whole_step(step: Step) -> str | None:
    optimizer, gradients, scale = step.optimizer, step.gradients, step.loss_scale
    if optimizer.gradient_accumulation_steps:  # adding to the accumulator makes them dense
        gradients = [tf.convert_to_tensor(gradient) for gradient in gradients]
    fused, rest = update_batch.split(
        optimizer, gradients, step.variables, update_batch.takes_slices(optimizer)
    )
    if not _can_take_whole_step(optimizer, fused, rest):
        return None
    if scale is not None:
        rest.gradients = [scale.unscale(gradient) for gradient in rest.gradients]
    return _all_passes(optimizer, fused, rest, 1.0 if scale is None else scale.value)


def _can_take_whole_step(optimizer: keras.Optimizer, fused: Batch, rest: Batch) -> bool:
    if not optimizer.gradient_accumulation_steps:
        return bool(fused)
    # Keras resets every accumulator, and clips each replica's separately. Ours hold their sum.
    everything = not rest and len(fused.variables) == len(optimizer_api.built_variables(optimizer))
    return everything and (context.replicas() == 1 or clipping_of(optimizer)[0] == "none")


def _all_passes(optimizer: keras.Optimizer, fused: Batch, rest: Batch, loss_scale: Any) -> str:
    """Unscales, accumulates, clips, decays, updates and averages. `rest` is already unscaled."""
    clipping, clip = clipping_of(optimizer)
    if clipping != "none" and context.replicas() > 1:
        # Keras clips each replica's gradients before it sums them.
        count = len(fused.gradients)
        unscaled = [gradient / loss_scale for gradient in fused.gradients]
        clipped = optimizer_api.clip(optimizer, unscaled + rest.gradients)
        fused.gradients, rest.gradients = clipped[:count], clipped[count:]
        clipping, loss_scale = "none", 1.0

    other_squares: Any = 0.0
    if clipping == "global_norm" and rest:
        other_squares = tf.add_n(
            [float32(keras.ops.sum(keras.ops.square(g))) for g in rest.gradients]
        )
    rate = optimizer.learning_rate
    clip_factor = _update(
        fused,
        rate,
        loss_scale=loss_scale,
        weight_decay=optimizer.weight_decay,
        clipping=clipping,
        clip=clip,
        other_squares=other_squares,
        accumulation_steps=optimizer.gradient_accumulation_steps or 1,
    )
    if rest:
        if clipping == "global_norm":
            rest.gradients = [g * tf.cast(clip_factor, g.dtype) for g in rest.gradients]
        elif clipping != "none":
            rest.gradients = optimizer_api.clip(optimizer, rest.gradients)
        optimizer_api.decay(optimizer, rest.variables)
    note = update_batch.leave(rest, rate)
    if optimizer.use_ema:
        _average(optimizer)
    return note


def all_finite(gradients: Sequence[tf.Tensor]) -> tf.Tensor:
    return binding.ops().fast_norm_all_finite(gradients)


def _update(
    batch: Batch,
    rate: Any,
    *,
    loss_scale: Any = 1.0,
    weight_decay: Any = None,
    clipping: str = "none",
    clip: float = 0.0,
    other_squares: Any = 0.0,
    accumulation_steps: int = 1,
) -> tf.Tensor:
    optimizer, rate = batch.optimizer, float32(rate)
    rule = update_rules.rule_of(optimizer)
    slots, due = rule.slots, True
    if accumulation_steps > 1:
        slots += ("gradient_accumulator",)
        due = (optimizer_api.calls(optimizer) + 1) % accumulation_steps == 0
    decays = (
        weight_decay is not None and optimizer_api.decays(optimizer, variable)
        for variable in batch.variables
    )
    sparse = [isinstance(gradient, tf.IndexedSlices) for gradient in batch.gradients]
    pairs = list(zip(batch.gradients, sparse, strict=True))
    gradients = [g.values if is_sparse else g for g, is_sparse in pairs]
    return binding.ops().fast_norm_update(
        variables=batch.handles(),
        state=[handle for handles in batch.slot_handles(slots) for handle in handles],
        gradients=all_reduce.sum_in_packs(gradients, [v.shape for v in batch.variables]),
        coefficients=[float32(value) for value in rule.coefficients(rate)],
        learning_rate=rate,
        loss_scale=float32(loss_scale),
        weight_decay=float32(0.0 if weight_decay is None else weight_decay),
        clip=float32(clip),
        other_squares=other_squares,
        due=due,
        indices=[tf.cast(g.indices, tf.int64) for g, is_sparse in pairs if is_sparse],
        sparse="".join("01"[flag] for flag in sparse),
        rule=rule.kernel,
        decays="".join("01"[flag] for flag in decays),
        clipping=clipping,
        accumulation_steps=accumulation_steps,
    )


def _average(optimizer: keras.Optimizer) -> None:
    """Updates the EMA of every variable, whether or not it has a gradient in this step."""
    variables = optimizer_api.built_variables(optimizer)
    variables = [v for v in variables if not optimizer_api.is_overwritten(optimizer, v)]
    if not all(update_batch.fusable(optimizer, variables)):
        optimizer_api.average_all(optimizer)
        return
    batch, step = Batch(optimizer, variables=variables), tf.convert_to_tensor(optimizer.iterations)
    every = optimizer.ema_overwrite_frequency
    binding.ops().fast_norm_average(
        variables=batch.handles(),
        averages=batch.slot_handles(["average"])[0],
        momentum=tf.cast(step != 0, tf.float32) * float32(optimizer.ema_momentum),
        overwrite=(step + 1) % every == 0 if every else False,
    )
