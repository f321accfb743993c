"""Update rules, in Keras' own order of operations, by their names in ops/update_rules.py.

A rule takes the gradient, up to three kinds of state, and `k`, which points to its scalars. It
gives what is subtracted from the weights, and the new state.
"""

import triton
import triton.language as tl


@triton.jit
def _momentum(
    g: tl.tensor, m: tl.tensor, rate: tl.tensor, k: tl.tensor, NESTEROV: tl.constexpr
) -> tuple:
    momentum = tl.load(k)
    m = m * momentum - g * rate
    return g * rate - m * momentum if NESTEROV else -m, m


@triton.jit
def _moments(g: tl.tensor, m: tl.tensor, v: tl.tensor, k: tl.tensor) -> tuple:
    rate_1, rate_2 = tl.load(k), tl.load(k + 1)
    return m + (g - m) * rate_1, v + (g * g - v) * rate_2


@triton.jit
def _adam(m: tl.tensor, v: tl.tensor, k: tl.tensor) -> tl.tensor:
    epsilon, corrected_rate = tl.load(k + 2), tl.load(k + 3)
    return tl.div_rn(m * corrected_rate, tl.sqrt_rn(v) + epsilon)


@triton.jit
def lamb_direction(m: tl.tensor, v: tl.tensor, k: tl.tensor) -> tl.tensor:
    epsilon, correction_1, correction_2 = tl.load(k + 2), tl.load(k + 3), tl.load(k + 4)
    return tl.div_rn(tl.div_rn(m, correction_1), tl.sqrt_rn(tl.div_rn(v, correction_2)) + epsilon)


@triton.jit
def _rmsprop(
    g: tl.tensor,
    v: tl.tensor,
    mean: tl.tensor,
    rate: tl.tensor,
    k: tl.tensor,
    CENTERED: tl.constexpr,
) -> tuple:
    rho, one_less_rho, epsilon = tl.load(k), tl.load(k + 1), tl.load(k + 2)
    v = v * rho + g * g * one_less_rho
    spread = v
    if CENTERED:
        mean = mean * rho + g * one_less_rho
        spread -= mean * mean
    return tl.div_rn(g * rate, tl.sqrt_rn(spread + epsilon)), v, mean


@triton.jit
def _lion(g: tl.tensor, m: tl.tensor, rate: tl.tensor, k: tl.tensor) -> tuple:
    beta_1, rate_1, beta_2, rate_2 = tl.load(k), tl.load(k + 1), tl.load(k + 2), tl.load(k + 3)
    blend = m * beta_1 + g * rate_1
    sign = tl.where(blend > 0, 1.0, tl.where(blend < 0, -1.0, blend))
    return sign * rate, m * beta_2 + g * rate_2


@triton.jit
def step(
    g: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    third: tl.tensor,
    rate: tl.tensor,
    k: tl.tensor,
    NAME: tl.constexpr,
) -> tuple:
    if NAME == "sgd":
        change = g * rate
    elif NAME == "momentum" or NAME == "nesterov":
        change, first = _momentum(g, first, rate, k, NAME == "nesterov")
    elif NAME == "adam":
        first, second = _moments(g, first, second, k)
        change = _adam(first, second, k)
    elif NAME == "amsgrad":
        first, second = _moments(g, first, second, k)
        third = tl.maximum(third, second, tl.PropagateNan.ALL)
        change = _adam(first, third, k)
    elif NAME == "lamb":
        first, second = _moments(g, first, second, k)
        change = lamb_direction(first, second, k)
    elif NAME == "rmsprop" or NAME == "rmsprop_centered":
        change, first, second = _rmsprop(g, first, second, rate, k, NAME != "rmsprop")
    elif NAME == "rmsprop_momentum" or NAME == "rmsprop_momentum_centered":
        change, first, third = _rmsprop(g, first, third, rate, k, NAME != "rmsprop_momentum")
        second = second * tl.load(k + 3) + change
        change = second
    elif NAME == "adagrad":
        first += g * g
        change = tl.div_rn(g * rate, tl.sqrt_rn(first + tl.load(k)))
    else:
        tl.static_assert(NAME == "lion")
        change, first = _lion(g, first, rate, k)
    return change, first, second, third
