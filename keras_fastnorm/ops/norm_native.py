"""Batch normalization by our own kernels, and their gradients."""

from typing import Any

import tensorflow as tf

from keras_fastnorm.compat import keras_api, tf_api
from keras_fastnorm.ops import library, moving, norm_moments, norm_sync
from keras_fastnorm.ops.activations import LINEAR, RELU, Activation
from keras_fastnorm.ops.norm_spec import Finish, Norm

_ATTRIBUTES = ("axis", "epsilon", "activation", "parameter", "batch_statistics")


def start(norm: Norm) -> Finish:
    gamma, beta = norm.affine("float32")
    # Whether the apply op's gradient is to cover the statistics too.
    own_statistics = norm.batch_statistics and not norm.across_replicas
    if own_statistics:
        mean, variance = _batch_statistics(norm)
    elif norm.batch_statistics:
        mean, variance = _shared_statistics(norm)
    else:
        mean, variance = norm.moving("float32")

    def finish(
        residual: Any = None, activation: Activation = LINEAR, may_broadcast: bool = False
    ) -> Any:
        x = norm.x
        if may_broadcast:  # repeating x changes neither its statistics nor their gradient
            shape = tf.broadcast_dynamic_shape(tf.shape(x), tf.shape(residual))
            x, residual = (tf.broadcast_to(operand, shape) for operand in (x, residual))
            x.set_shape(norm.x.shape)
        return library.require().ops.fast_norm_apply(
            x,
            mean,
            variance,
            gamma,
            beta,
            [] if residual is None else [residual],
            axis=norm.axis,
            epsilon=norm.epsilon,
            activation=activation.name,
            parameter=activation.parameter,
            batch_statistics=own_statistics,
        )

    return finish


def _batch_statistics(norm: Norm) -> tuple[tf.Tensor, tf.Tensor]:
    ops = library.require().ops
    x = tf.stop_gradient(norm.x)
    handles = _writable_handles(norm)
    if handles:
        mean, variance = ops.fast_norm_moving_moments(
            *handles, x, axis=norm.axis, keep=norm.momentum, rate=1.0 - norm.momentum
        )
        return mean, variance
    mean, variance = _moments(norm, x)
    moving.update(norm, mean, variance)
    return mean, variance


def _shared_statistics(norm: Norm) -> tuple[tf.Tensor, tf.Tensor]:
    count = tf.size(norm.x, tf.int64) // norm.channels
    merged = norm_sync.merge(*_moments(norm, norm.x), count)
    mean, variance, count = (tf.cast(value, tf.float32) for value in merged)
    moving.update(norm, mean, variance * (count / count))  # NaN for an empty batch
    return mean, variance


def _moments(norm: Norm, x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    mean, variance = library.require().ops.fast_norm_moments(x, axis=norm.axis)
    mean.set_shape([norm.channels])
    variance.set_shape([norm.channels])
    return mean, variance


def _writable_handles(norm: Norm) -> list[tf.Tensor]:
    """The moving statistics' handles, or none if the kernel may not write to them."""
    if keras_api.in_stateless_scope():
        return []
    both = (norm.moving_mean, norm.moving_variance)
    variables = [tf_api.local_variable(v.value) for v in both if v.aggregation == "none"]
    handles = [v.handle for v in variables if v is not None and v.dtype == tf.float32]
    return handles if len(handles) == 2 else []


def _activation(op: Any) -> Activation:
    name = tf.compat.as_str(op.get_attr("activation"))
    return Activation(name, float(op.get_attr("parameter")))


tf.no_gradient("FastNormMovingMoments")


@tf.RegisterGradient("FastNormMoments")
def _moments_gradient(op: Any, dmean: Any, dvariance: Any) -> tf.Tensor:
    """(dmean + 2 * dvariance * (x - mean)) / n, which is a norm with a variance of 1."""
    x, mean = op.inputs[0], op.outputs[0]
    share = tf.cast(tf.size(mean, tf.int64) / tf.size(x, tf.int64), tf.float32)
    slope, offset = (tf.zeros_like(mean) if d is None else d * share for d in (dvariance, dmean))
    return library.require().ops.fast_norm_apply(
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
    activation = _activation(op)
    # ReLU's output gives its slope, and the next layer keeps that anyway; the residual can go.
    saved_output = bool(residual) and activation == RELU
    saved = [] if activation == LINEAR else [op.outputs[0]] if saved_output else residual
    dy = tf.convert_to_tensor(dy)
    dx, dgamma, dbeta, dresidual = library.require().ops.fast_norm_apply_grad(
        *(x, mean, variance, gamma, beta, dy, saved),
        saved_output=saved_output,
        **{name: op.get_attr(name) for name in _ATTRIBUTES},
    )
    dmean = dvariance = None
    if not op.get_attr("batch_statistics") and not {1, 2} <= set(tf_api.skipped_inputs(op)):
        inverse = tf.math.rsqrt(variance + op.get_attr("epsilon"))
        dmean, dvariance = -dbeta * gamma * inverse, -0.5 * dgamma * gamma * tf.square(inverse)
    return [dx, dmean, dvariance, dgamma, dbeta] + [dresidual if saved else dy] * len(residual)


@tf.RegisterGradient("FastNormApplyGrad")
def _second_gradient(op: Any, *upstream: Any) -> list[Any]:
    """Differentiates the backward pass, written again in plain ops."""
    inputs = list(op.inputs)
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
    with tf.GradientTape() as activation_tape:
        activation_tape.watch(z)
        y = _activation(op)(z)
    g = activation_tape.gradient(y, z, output_gradients=tf.cast(dy, tf.float32))
    gradients = norm_tape.gradient(normalized, [x, gamma, beta], output_gradients=g)
    return list(gradients) + [tf.cast(g, x.dtype)] * len(saved)
