"""The activations that kernels can run. csrc/norm/activations.h has their C++."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
from keras import activations, ops

from keras_fastnorm.compat import hub_api

_FORMULAS: dict[str, Callable[[Any, float], Any]] = {
    "linear": lambda z, _: z,
    "relu": lambda z, _: activations.relu(z),
    "capped_relu": lambda z, cap: activations.relu(z, max_value=cap),
    "leaky_relu": lambda z, slope: activations.leaky_relu(z, negative_slope=slope),
    "silu": lambda z, _: activations.silu(z),
    "hard_silu": lambda z, _: activations.hard_silu(z),
    "gelu": lambda z, _: activations.gelu(z),
    "approximate_gelu": lambda z, _: activations.gelu(z, approximate=True),
}


class Activation(NamedTuple):
    """An activation's name and settings. Calling it runs Keras' own formula."""

    name: str
    parameter: float = 0.0
    # The derivatives exactly at the lower and the upper kink, on which the backends differ.
    kink_slopes: tuple[float, float] = (0.0, 0.0)

    def __call__(self, z: Any) -> Any:
        return _FORMULAS[self.name](z, self.parameter)

    @property
    def kinks(self) -> tuple[float, float] | None:
        ends = {"capped_relu": (0.0, self.parameter), "hard_silu": (-3.0, 3.0)}
        return (0.0, 0.0) if self.name == "leaky_relu" else ends.get(self.name)

    @property
    def output_gives_slope(self) -> bool:
        """Whether the derivative follows from the output alone, so the input needn't be saved."""
        name, parameter, slopes = self
        if name == "leaky_relu" and parameter != 0:
            return parameter > 0
        return name in ("linear", "relu", "capped_relu", "leaky_relu") and slopes == (0, 0)

    def gradient_by_output(self, y: Any, dy: Any) -> Any:
        if self.name == "leaky_relu":
            at_zero = ops.where(y == 0, dy * self.kink_slopes[0], dy * self.parameter)
            return ops.where(y > 0, dy, at_zero)
        rises = (y > 0) & (y < self.parameter) if self.name == "capped_relu" else y > 0
        return dy if self.name == "linear" else ops.where(rises, dy, ops.zeros_like(dy))

    def attributes(self, prefix: str = "") -> tuple[tuple[str, Any], ...]:
        return (
            (prefix + "activation", self.name),
            (prefix + "parameter", self.parameter),
            (prefix + "kink_slopes", self.kink_slopes),
        )

    def __str__(self) -> str:
        if self[:2] == RELU6[:2]:
            return "relu6"
        return f"{self.name}({self.parameter:g})" if self.parameter else self.name


LINEAR = Activation("linear")
RELU = Activation("relu")
RELU6 = Activation("capped_relu", 6.0)


def gelu(approximate: object) -> Activation:
    return Activation("approximate_gelu" if approximate else "gelu")


_BY_FUNCTION = (
    (None, LINEAR),
    (activations.linear, LINEAR),
    (activations.relu, RELU),
    (activations.relu6, RELU6),
    (activations.leaky_relu, Activation("leaky_relu", 0.2)),
    (activations.silu, Activation("silu")),
    (activations.hard_silu, Activation("hard_silu")),
    (activations.gelu, gelu(False)),
    (keras.ops.gelu, gelu(True)),
)


def from_function(function: Callable[[Any], Any] | None) -> Activation | None:
    """The `Activation` for a Keras activation function, or None if it has no kernel."""
    if isinstance(function, functools.partial) and function.keywords.keys() == {"approximate"}:
        is_gelu = function.func in (activations.gelu, keras.ops.gelu) and not function.args
        return gelu(function.keywords["approximate"]) if is_gelu else None
    if hub_api.is_gelu(function):
        return gelu(True)
    return next((kernel for known, kernel in _BY_FUNCTION if function is known), None)
