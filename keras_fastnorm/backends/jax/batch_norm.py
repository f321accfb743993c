"""The portable route's training formula on JAX, arranged so that XLA keeps nothing but x.

The forward pass sums once about a rough mean; the backward pass takes two sums to stock's three. `x
- v` and `x + -v` are written differently on purpose: on a CPU, XLA materializes a broadcast that
has two uses, instead of fusing it into each sum.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from keras_fastnorm.graph.types import Node
from keras_fastnorm.ops.base import plus
from keras_fastnorm.ops.batch_norm import BatchNorm
from keras_fastnorm.ops.kernels import Context
from keras_fastnorm.ops.moments import along, other_axes


def applies(node: Node, _: Context) -> bool:
    sized = all(isinstance(size, int) and size > 0 for size in node.inputs[0].shape)
    return bool(node.op.training and not node.op.synchronized and sized)


def forward(op: BatchNorm, x: Any, *others: Any) -> tuple[Any, Any, Any]:
    *_, gamma, beta, residual = others
    y, mean, variance = _jitted(x, gamma, beta, op.axis, op.epsilon)
    return op.activation(plus(y.astype(x.dtype), residual)), mean, variance


def _rough_mean(x: Any, axes: tuple[int, ...]) -> Any:
    """The mean of at least an eighth of each channel.

    Whatever the data, it is within sqrt(7) deviations of the true mean, so that the variance loses
    at most three bits, and in practice none. The batch axis is not cut: it may be sharded.
    """
    axis = next((i for i in axes if i and x.shape[i] > 1), None)
    if axis is not None:
        length = math.ceil(x.shape[axis] / 8)
        start = (x.shape[axis] - length) // 2  # an image's edges are not typical of it
        x = jax.lax.slice_in_dim(x, start, start + length, axis=axis)
    return jnp.mean(x, axes)


@functools.partial(jax.custom_jvp, nondiff_argnums=(3, 4))
def _normalize(x: Any, gamma: Any, beta: Any, axis: int, epsilon: float) -> tuple[Any, Any, Any]:
    axes, wide = other_axes(x.ndim, axis), x.astype(gamma.dtype)
    spread = functools.partial(along, rank=x.ndim, axis=axis)
    shift = _rough_mean(wide, axes)
    drift = jnp.mean(wide - spread(shift), axes)
    variance = jnp.abs(jnp.mean(jnp.square(wide + spread(-shift)), axes) - jnp.square(drift))
    mean = shift + drift
    rounding = drift - (mean - shift)
    scale = gamma * jax.lax.rsqrt(variance + epsilon)
    return (wide - spread(mean)) * spread(scale) + spread(beta - rounding * scale), mean, variance


@_normalize.defjvp
def _normalize_jvp(axis: int, epsilon: float, primals: Any, tangents: Any) -> tuple[Any, Any]:
    x, gamma, _ = primals
    y, mean, variance = _normalize(*primals, axis, epsilon)
    axes = other_axes(x.ndim, axis)
    spread = functools.partial(along, rank=x.ndim, axis=axis)

    # Checkpointed, so that reverse mode saves x and not what is made from it.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def tangent(x: Any, gamma: Any, mean: Any, variance: Any, *changes: Any) -> Any:
        x, (dx, dgamma, dbeta) = x.astype(gamma.dtype), (d.astype(gamma.dtype) for d in changes)
        inverse = jax.lax.rsqrt(variance + epsilon)
        scale = gamma * inverse
        dmean, dvariance = jnp.mean(dx, axes), 2 * jnp.mean((x - spread(mean)) * dx, axes)
        dscale = inverse * (dgamma - 0.5 * scale * inverse * dvariance)
        dy = dx * spread(scale) + (x + spread(-mean)) * spread(dscale)
        return dy + spread(dbeta - scale * dmean), dmean, dvariance

    return (y, mean, variance), tangent(x, gamma, mean, variance, *tangents)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _jitted(x: Any, gamma: Any, beta: Any, axis: int, epsilon: float) -> tuple[Any, Any, Any]:
    """The output, mean and variance of a batch that is not empty, in gamma's dtype."""
    return _normalize(x, gamma, beta, axis, epsilon)
