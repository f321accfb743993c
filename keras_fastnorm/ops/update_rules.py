"""The update rules that have kernels, in csrc/update/ and backends/torch/triton/."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
from keras import ops, optimizers


class Rule(NamedTuple):
    """A kernel's name, and the state that it advances."""

    kernel: str
    slots: tuple[str, ...]
    # Gives the kernel's scalars for the optimizer's current step, from a float32 learning rate.
    coefficients: Callable[[Any], tuple[Any, ...]]


def _corrections(o: Any) -> tuple[Any, Any]:
    """1 - beta^t for both betas."""
    step = ops.cast(o.iterations + 1, "float32")
    first, second = (1 - ops.cast(beta, "float32") ** step for beta in (o.beta_1, o.beta_2))
    return first, second


def _sgd(o: Any) -> Rule:
    """m = momentum * m - rate * g; w += m, or with Nesterov, w += momentum * m - rate * g."""
    if o.momentum == 0:
        return Rule("sgd", (), lambda _: ())
    name = "nesterov" if o.nesterov else "momentum"
    return Rule(name, ("sgd_momentum",), lambda _: (o.momentum,))


def _adam(o: Any) -> Rule:
    """w -= rate * sqrt(1 - beta_2^t) / (1 - beta_1^t) * m / (sqrt(v) + epsilon)."""

    def scalars(rate: Any) -> tuple[Any, ...]:
        first, second = _corrections(o)
        return 1 - o.beta_1, 1 - o.beta_2, o.epsilon, rate * ops.sqrt(second) / first

    if o.amsgrad:
        return Rule("amsgrad", ("momentum", "velocity", "velocity_hat"), scalars)
    return Rule("adam", ("momentum", "velocity"), scalars)


def _lamb(o: Any) -> Rule:
    """u = Adam's direction; w -= rate * |w| / |u| * u."""
    return Rule(
        "lamb",
        ("momentum", "velocity"),
        lambda _: (1 - o.beta_1, 1 - o.beta_2, o.epsilon, *_corrections(o)),
    )


def _rmsprop(o: Any) -> Rule:
    """v = rho * v + (1 - rho) * g^2; w -= rate * g / sqrt(v + epsilon)."""
    moving, centered = bool(o.momentum > 0), bool(o.centered)
    return Rule(
        "rmsprop" + "_momentum" * moving + "_centered" * centered,
        ("velocity",) + ("momentum",) * moving + ("average_gradient",) * centered,
        lambda _: (o.rho, 1 - o.rho, o.epsilon, o.momentum),
    )


def _adagrad(o: Any) -> Rule:
    """a += g^2; w -= rate * g / sqrt(a + epsilon)."""
    return Rule("adagrad", ("accumulator",), lambda _: (o.epsilon,))


def _lion(o: Any) -> Rule:
    """w -= rate * sign(beta_1 * m + (1 - beta_1) * g); m = beta_2 * m + (1 - beta_2) * g."""

    def scalars(_: Any) -> tuple[Any, ...]:
        beta_1, beta_2 = (ops.cast(beta, "float32") for beta in (o.beta_1, o.beta_2))
        return beta_1, 1 - beta_1, beta_2, 1 - beta_2

    return Rule("lion", ("momentum",), scalars)


_RULES: dict[type, Callable[[Any], Rule]] = {
    optimizers.SGD: _sgd,
    optimizers.Adam: _adam,
    optimizers.Lamb: _lamb,
    optimizers.RMSprop: _rmsprop,
    optimizers.Adagrad: _adagrad,
    optimizers.Lion: _lion,
}
# Keyed by `update_step`, so that AdamW and other subclasses that inherit it are found too.
_CLASSES = {cls.update_step: cls for cls in _RULES}  # type: ignore[attr-defined]


def has_rule(optimizer: keras.Optimizer) -> bool:
    return type(optimizer).update_step in _CLASSES


def stock_class(optimizer: keras.Optimizer) -> type:
    """The Keras class whose `update_step` the optimizer uses."""
    return _CLASSES[type(optimizer).update_step]


def rule_of(optimizer: keras.Optimizer) -> Rule:
    return _RULES[stock_class(optimizer)](optimizer)
