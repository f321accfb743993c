"""What a kernel runs after a norm or a product. csrc/norm/activations.h has the other half."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras

_FORMULAS: dict[str, Callable[[Any, float], Any]] = {
    "linear": lambda z, _: z,
    "relu": lambda z, _: keras.activations.relu(z),
    "capped_relu": lambda z, cap: keras.activations.relu(z, max_value=cap),
    "leaky_relu": lambda z, slope: keras.activations.leaky_relu(z, negative_slope=slope),
    "silu": lambda z, _: keras.activations.silu(z),
    "hard_silu": lambda z, _: keras.activations.hard_silu(z),
    "gelu": lambda z, _: keras.activations.gelu(z),
    "approximate_gelu": lambda z, _: keras.activations.gelu(z, approximate=True),
}


class Activation(NamedTuple):
    """A kernel's name and its one parameter. Calling it runs Keras' own formula."""

    name: str
    parameter: float = 0.0

    def __call__(self, z: Any) -> Any:
        return _FORMULAS[self.name](z, self.parameter)

    @property
    def tells_slope(self) -> bool:
        """Whether its output does as well as its input for the gradient."""
        return self.name in ("linear", "relu", "capped_relu", "leaky_relu") and self.parameter >= 0

    def through(self, y: Any, dy: Any) -> Any:
        """That gradient."""
        if self.name == "leaky_relu":
            return keras.ops.where(y > 0, dy, dy * self.parameter)
        rises = (y > 0) & (y < self.parameter) if self.name == "capped_relu" else y > 0
        return dy if self.name == "linear" else keras.ops.where(rises, dy, keras.ops.zeros_like(dy))

    def __str__(self) -> str:
        if self == RELU6:
            return "relu6"
        return f"{self.name}({self.parameter:g})" if self.parameter else self.name


LINEAR = Activation("linear")
RELU = Activation("relu")
RELU6 = Activation("capped_relu", 6.0)


def gelu(approximate: object) -> Activation:
    return Activation("approximate_gelu" if approximate else "gelu")


_BY_FUNCTION = (
    (keras.activations.linear, LINEAR),
    (keras.activations.relu, RELU),
    (keras.activations.relu6, RELU6),
    (keras.activations.leaky_relu, Activation("leaky_relu", 0.2)),
    (keras.activations.silu, Activation("silu")),
    (keras.activations.hard_silu, Activation("hard_silu")),
    (keras.activations.gelu, gelu(False)),
    (keras.ops.gelu, gelu(True)),
)


def from_function(function: Callable[[Any], Any]) -> Activation | None:
    """The kernel for a function of `keras.activations`, if there is one."""
    if isinstance(function, functools.partial) and function.keywords.keys() == {"approximate"}:
        is_gelu = function.func in (keras.activations.gelu, keras.ops.gelu) and not function.args
        return gelu(function.keywords["approximate"]) if is_gelu else None
    return next((kernel for known, kernel in _BY_FUNCTION if function is known), None)


class Epilogue(NamedTuple):
    """`activation(y + residual)`. The residual has y's dtype and, as far as is known, its shape."""

    residual: Any = None
    activation: Activation = LINEAR
    may_broadcast: bool = False  # whether sizes unknown while tracing may turn out to differ
    one_batch: bool = False  # whether only the batch's size is unknown, and both have one source
    remade: bool = False  # whether the next layers keep the residual, to make the output again

    def __call__(self, y: Any) -> Any:
        return self.activation(y if self.residual is None else y + self.residual)
