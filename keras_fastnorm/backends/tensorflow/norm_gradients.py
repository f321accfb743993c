"""The gradients of the native norm's ops, to any order."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_fastnorm.backends.tensorflow import binding, compat
from keras_fastnorm.ops import norm_moments
from keras_fastnorm.ops.epilogue import LINEAR, RELU, Activation
from keras_fastnorm.ops.norm import Norm

_ATTRIBUTES = ("axis", "epsilon", "activation", "parameter", "batch_statistics")
# On a gradient: the output that it is for, and what the norm's inputs get if it is the only one.
_AHEAD = "_keras_fastnorm_ahead"
# On an output: that the next layers don't keep it.
REMADE = "_keras_fastnorm_remade"


def as_step_after(earlier: tf.Tensor, norm: Norm, emit: Callable[[], tf.Tensor]) -> tf.Tensor:
    """Emits the fused op again, with one more step, and shows tapes only that step.

    So `earlier` keeps its gradient, and what a tape didn't record stays unrecorded. If nothing
    else uses `earlier`, the graph prunes it and the step's own gradient, and runs the fused pass.
    """
    residual, activation = norm.epilogue.residual, norm.epilogue.activation

    def of_activation(dy: Any) -> list[Any]:
        found = _apply_gradient(y.op, dy)
        g = _through(activation, earlier, dy) if residual is None else found.pop()
        setattr(g, _AHEAD, (earlier, found))
        return [g]

    def of_add(dy: Any) -> list[Any]:
        fit = _summed_to if norm.epilogue.may_broadcast else lambda g, _: g
        dy = tf.convert_to_tensor(dy)
        found, g = _found_ahead(dy, y), fit(dy, norm.x)
        if found:
            setattr(g, _AHEAD, (earlier, [fit(found[0], norm.x), *found[1:]]))
        return [g, fit(dy, residual)]

    if activation == LINEAR:
        y = compat.with_gradient(lambda *_: emit(), [earlier, residual], of_add)
    else:
        y = compat.with_gradient(lambda _: emit(), [earlier], of_activation)
    return y


def _found_ahead(dy: Any, y: Any) -> list[Any]:
    output, found = getattr(dy, _AHEAD, (None, []))
    return list(found) if found and output is y else []


def _summed_to(gradient: tf.Tensor, operand: tf.Tensor) -> tf.Tensor:
    shape = tf.shape(operand)
    axes, _ = tf.raw_ops.BroadcastGradientArgs(s0=shape, s1=tf.shape(gradient))
    return tf.reshape(tf.reduce_sum(gradient, axes), shape)


def _through(activation: Activation, z: Any, dy: Any) -> tf.Tensor:
    with tf.GradientTape() as tape:
        z = tf.identity(z)
        tape.watch(z)
        y = activation(z)
    return tape.gradient(y, z, output_gradients=dy)


def _activation(op: Any) -> Activation:
    name = tf.compat.as_str(op.get_attr("activation"))
    return Activation(name, float(op.get_attr("parameter")))


@tf.RegisterGradient("FastNormMoments")
def _moments_gradient(op: Any, dmean: Any, dvariance: Any) -> tf.Tensor:
    """(dmean + 2 * dvariance * (x - mean)) / n, which is a norm with a variance of 1."""
    x, mean = op.inputs[0], op.outputs[0]
    share = tf.cast(tf.size(mean, tf.int64) / tf.size(x, tf.int64), tf.float32)
    slope, offset = (tf.zeros_like(mean) if d is None else d * share for d in (dvariance, dmean))
    return binding.ops().fast_norm_apply(
        *(x, mean, tf.ones_like(mean), 2 * slope, offset, []),
        axis=op.get_attr("axis"),
        epsilon=0.0,
        activation=LINEAR.name,
        parameter=0.0,
        batch_statistics=False,
    )


@tf.RegisterGradient("FastNormApply")
def _apply_gradient(op: Any, dy: tf.Tensor) -> list[Any]:
    x, mean, variance, gamma, beta, *residual = op.inputs
    if hasattr(dy, _AHEAD) and not residual and (found := _found_ahead(dy, op.outputs[0])):
        return found
    activation = _activation(op)
    # ReLU's output gives its slope, and the next layer keeps that anyway; the residual can go.
    saved_output = bool(residual) and activation == RELU and not hasattr(op.outputs[0], REMADE)
    saved = [] if activation == LINEAR else [op.outputs[0]] if saved_output else residual
    dy = tf.convert_to_tensor(dy)
    dx, dgamma, dbeta, dresidual = binding.ops().fast_norm_apply_grad(
        *(x, mean, variance, gamma, beta, dy, saved),
        saved_output=saved_output,
        **{name: op.get_attr(name) for name in _ATTRIBUTES},
    )
    dmean = dvariance = None
    if not op.get_attr("batch_statistics") and not {1, 2} <= set(compat.skipped_inputs(op)):
        inverse = tf.math.rsqrt(variance + op.get_attr("epsilon"))
        dmean, dvariance = -dbeta * gamma * inverse, -0.5 * dgamma * gamma * tf.square(inverse)
    return [dx, dmean, dvariance, dgamma, dbeta] + [dresidual if saved else dy] * len(residual)


@tf.RegisterGradient("FastNormApplyGrad")
def _second_gradient(op: Any, *upstream: Any) -> list[Any]:
    """Differentiates the backward pass, written again in plain ops."""
    # Tensors of this graph, one for each input: in control flow, the op's lie in another.
    inputs = [tf.identity(tensor) for tensor in op.inputs]
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        outputs = _plain_backward(op, *inputs)
    used = [(y, dy) for y, dy in zip(outputs, upstream, strict=False) if dy is not None]
    targets, output_gradients = zip(*used, strict=True) if used else ((), ())
    if not targets:
        return [None] * len(inputs)
    return list(tape.gradient(list(targets), inputs, output_gradients=list(output_gradients)))


def _plain_backward(
    op: Any, x: Any, mean: Any, variance: Any, gamma: Any, beta: Any, dy: Any, *saved: Any
) -> list[tf.Tensor]:
    rank, axis = x.shape.rank, op.get_attr("axis")
    with tf.GradientTape() as norm_tape:
        norm_tape.watch([x, gamma, beta])
        wide = tf.cast(x, tf.float32)
        if op.get_attr("batch_statistics"):
            batch = norm_moments.moments(wide, rank, axis)
        else:
            centered = wide - norm_moments.along(mean, rank, axis)
            batch = norm_moments.Moments(mean, variance, centered, drift=0.0, count=None)
        normalized = norm_moments.normalize(batch, gamma, beta, op.get_attr("epsilon"), rank, axis)
    z = normalized
    if saved:
        other = tf.cast(saved[0], tf.float32)
        z = other if op.get_attr("saved_output") else z + other
    g = _through(_activation(op), z, tf.cast(dy, tf.float32))
    gradients = norm_tape.gradient(normalized, [x, gamma, beta], output_gradients=g)
    return list(gradients) + [tf.cast(g, x.dtype)] * len(saved)
