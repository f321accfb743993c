"""What each native kernel computes, in plain ops that can be differentiated to any order."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import keras

from keras_fastnorm.native.requests import Convolution, Normalization, Request
from keras_fastnorm.ops import norm_moments
from keras_fastnorm.ops.epilogue import LINEAR


def run(request: Request, after: Sequence[Any] = ()) -> list[Any]:
    return list(_FUNCTIONS[request.name](request.op, *request.inputs))


def _moments(op: Normalization, x: Any) -> Any:
    return norm_moments.moments(x.astype(jnp.float32), x.ndim, op.axis)[:2]


def _norm(op: Normalization, x: Any, mean: Any, variance: Any, *others: Any) -> Any:
    (gamma, beta, *residual), wide = others, x.astype(jnp.float32)
    if op.batch_statistics:  # from x again, for their derivatives
        batch = norm_moments.moments(wide, x.ndim, op.axis)
        z = norm_moments.normalize(batch, gamma, beta, op.epsilon, x.ndim, op.axis)
    else:  # Keras' own form, which converters know
        z = keras.ops.batch_normalization(wide, mean, variance, op.axis, beta, gamma, op.epsilon)
    return [op.activation(z + residual[0] if residual else z).astype(x.dtype)]


def _norm_backward(op: Normalization, x: Any, mean: Any, variance: Any, *others: Any) -> Any:
    gamma, beta, dy, *kept = others
    passed = []
    if kept and op.keeps_output:
        dy, op = jnp.where(kept.pop() > 0, dy, 0), replace(op, activation=LINEAR)
        passed = [dy]
    _, backward = jax.vjp(lambda x, *xs: _norm(op, x, mean, variance, *xs), x, gamma, beta, *kept)
    return [*backward([dy]), *passed]


def _conv(op: Convolution, x: Any, weights: Any, *bias: Any) -> Any:
    y = jax.lax.conv_general_dilated(
        x,
        weights.swapaxes(2, 3) if op.depthwise else weights,
        (op.rows.stride, op.columns.stride),
        [(window.before, window.after) for window in (op.rows, op.columns)],
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=x.shape[3] if op.depthwise else 1,
    )
    return [y + bias[0] if bias else y]


def _conv_input_gradient(op: Convolution, dy: Any, weights: Any) -> Any:
    (x,) = op.input_gradient(dy, weights).outputs
    return jax.vjp(lambda x: _conv(op, x, weights), jnp.zeros(x.shape, dy.dtype))[1]([dy])


def _conv_weight_gradient(op: Convolution, x: Any, dy: Any) -> Any:
    zeros = [jnp.zeros(output.shape, x.dtype) for output in op.weight_gradient(x, dy).outputs]
    return jax.vjp(lambda *parameters: _conv(op, x, *parameters), *zeros)[1]([dy])


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "moments": _moments,
    "norm": _norm,
    "norm_backward": _norm_backward,
    "conv": _conv,
    "conv_input_gradient": _conv_input_gradient,
    "conv_weight_gradient": _conv_weight_gradient,
}
