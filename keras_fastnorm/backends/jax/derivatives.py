"""Gives a function a backward pass of native kernels, and keeps forward mode, unlike `custom_vjp`.

Its tangent is one linear primitive. Transposed, that is the backward pass. Run as it is, it is the
transpose of the backward pass in plain ops.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad

from keras_fastnorm.backends.jax import binding, plain

Run = Callable[..., list[Any]]  # `binding.run` or `plain.run`


class Function(Protocol):
    """It must be hashable. `needed` tells for each source whether its gradient is."""

    @property
    def sources(self) -> int:
        """How many of the operands y is a function of. The rest only help the backward pass."""

    def forward(self, *operands: Any) -> Any: ...

    def keep(self, y: Any, operands: Sequence[Any], needed: Sequence[bool]) -> Sequence[Any]: ...

    def backward(self, run: Run, kept: Any, dy: Any, needed: Sequence[bool]) -> Sequence[Any]: ...


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def call(function: Function, *operands: Any) -> Any:
    return function.forward(*operands)


@functools.partial(call.defjvp, symbolic_zeros=True)
def _jvp(function: Function, primals: Any, tangents: Any) -> tuple[Any, Any]:
    y, tangents = call(function, *primals), tangents[: function.sources]
    needed = tuple(not isinstance(tangent, SymbolicZero) for tangent in tangents)
    given = [tangent for tangent, need in zip(tangents, needed, strict=True) if need]
    if not given:
        return y, jnp.zeros_like(y)
    kept = function.keep(y, primals, needed)
    (dy,) = _linear.bind(*kept, *given, function=function, needed=needed, y=(y.shape, y.dtype))
    return y, dy


def _gradients(run: Run, function: Function, kept: Any, dy: Any, needed: Any) -> list[Any]:
    found = function.backward(run, kept, dy, needed)
    return [gradient for gradient, need in zip(found, needed, strict=False) if need]


def _tangent(*operands: Any, function: Function, needed: Any, y: Any) -> Sequence[Any]:
    kept, tangents = operands[: -sum(needed)], operands[-sum(needed) :]
    backward = functools.partial(_gradients, plain.run, function, kept, needed=needed)
    return list(jax.vjp(backward, jnp.zeros(*y))[1](list(tangents)))


def _transpose(cotangents: Any, *operands: Any, function: Function, needed: Any, y: Any) -> Any:
    kept, tangents = operands[: -sum(needed)], operands[-sum(needed) :]
    found = _gradients(binding.run, function, kept, ad.instantiate_zeros(cotangents[0]), needed)
    asked = [g if ad.is_undefined_primal(t) else None for g, t in zip(found, tangents, strict=True)]
    return [*[None] * len(kept), *asked]


_linear = binding.define("keras_fastnorm_tangent", _tangent)
_linear.def_abstract_eval(lambda *_, y, **params: [jax.core.ShapedArray(*y)])
ad.primitive_transposes[_linear] = _transpose
