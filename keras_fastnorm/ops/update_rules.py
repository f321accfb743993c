"""The update rules that have a kernel. csrc/update/rules.h has the other half."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
from keras import ops, optimizers


class Rule(NamedTuple):
    """A kernel's name, the state that it advances, and its scalars for this step."""

    kernel: str
    slots: tuple[str, ...]
    coefficients: tuple[Any, ...]


def _corrections(o: Any) -> tuple[Any, Any]:
    """1 - beta^t for both betas."""
    step = ops.cast(o.iterations + 1, "float32")
    first, second = (1 - ops.cast(beta, "float32") ** step for beta in (o.beta_1, o.beta_2))
    return first, second


def _sgd(o: Any, rate: Any) -> Rule:
    """m = momentum * m - rate * g; w += m, or with Nesterov, w += momentum * m - rate * g."""
    if o.momentum == 0:
        return Rule("sgd", (), ())
    return Rule("nesterov" if o.nesterov else "momentum", ("sgd_momentum",), (o.momentum,))


def _adam(o: Any, rate: Any) -> Rule:
    """w -= rate * sqrt(1 - beta_2^t) / (1 - beta_1^t) * m / (sqrt(v) + epsilon)."""
    first, second = _corrections(o)
    scalars = (1 - o.beta_1, 1 - o.beta_2, o.epsilon, rate * ops.sqrt(second) / first)
    if o.amsgrad:
        return Rule("amsgrad", ("momentum", "velocity", "velocity_hat"), scalars)
    return Rule("adam", ("momentum", "velocity"), scalars)


def _lamb(o: Any, rate: Any) -> Rule:
    """u = Adam's direction; w -= rate * |w| / |u| * u."""
    scalars = (1 - o.beta_1, 1 - o.beta_2, o.epsilon, *_corrections(o))
    return Rule("lamb", ("momentum", "velocity"), scalars)


def _rmsprop(o: Any, rate: Any) -> Rule:
    """v = rho * v + (1 - rho) * g^2; w -= rate * g / sqrt(v + epsilon)."""
    moving, centered = bool(o.momentum > 0), bool(o.centered)
    return Rule(
        "rmsprop" + "_momentum" * moving + "_centered" * centered,
        ("velocity",) + ("momentum",) * moving + ("average_gradient",) * centered,
        (o.rho, 1 - o.rho, o.epsilon, o.momentum),
    )


def _adagrad(o: Any, rate: Any) -> Rule:
    """a += g^2; w -= rate * g / sqrt(a + epsilon)."""
    return Rule("adagrad", ("accumulator",), (o.epsilon,))


def _lion(o: Any, rate: Any) -> Rule:
    """w -= rate * sign(beta_1 * m + (1 - beta_1) * g); m = beta_2 * m + (1 - beta_2) * g."""
    beta_1, beta_2 = (ops.cast(beta, "float32") for beta in (o.beta_1, o.beta_2))
    return Rule("lion", ("momentum",), (beta_1, 1 - beta_1, beta_2, 1 - beta_2))


# Keyed by the stock method, so that AdamW and subclasses that keep it are found too.
_BY_UPDATE_STEP: dict[Any, Callable[[Any, Any], Rule]] = {
    optimizers.SGD.update_step: _sgd,
    optimizers.Adam.update_step: _adam,
    optimizers.Lamb.update_step: _lamb,
    optimizers.RMSprop.update_step: _rmsprop,
    optimizers.Adagrad.update_step: _adagrad,
    optimizers.Lion.update_step: _lion,
}


def has_rule(optimizer: keras.Optimizer) -> bool:
    return type(optimizer).update_step in _BY_UPDATE_STEP


def rule_of(optimizer: keras.Optimizer, rate: Any) -> Rule:
    """The optimizer's rule at its present step, for a float32 learning rate."""
    return _BY_UPDATE_STEP[type(optimizer).update_step](optimizer, rate)
