"""Gives an op a backward pass of native kernels, and keeps forward mode, unlike `custom_vjp`.

The op's JVP is one linear primitive, whose transpose rule runs the backward kernels. In forward
mode, that primitive is evaluated by transposing the backward pass in plain ops.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad

from keras_fastnorm.backends.jax import binding
from keras_fastnorm.ops import launches
from keras_fastnorm.ops.base import Op, Run, Upstream, filled, presence


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def apply(op: Op, *inputs: Any) -> list[Any]:
    outputs = binding.run(launches.forward(op, inputs, prunes=True))
    return [*outputs, inputs[0]] if op.returns_x else outputs


class _Linear(NamedTuple):
    op: Op
    saved: tuple[bool | None, ...]
    needed: tuple[bool, ...]
    shape: tuple[int, ...]  # x's
    results: tuple[Any, ...]  # the shape and dtype of y, and of the output that accumulates

    def gradients(self, run: Run, saved: Any, dy: Any, skip: Any = None) -> list[Any]:
        up = Upstream(dy, skip, self.shape, self.needed)
        found = launches.backward(self.op, run, filled(self.saved, saved), up)
        return [gradient for gradient, need in zip(found, self.needed, strict=True) if need]


@functools.partial(apply.defjvp, symbolic_zeros=True)
def _jvp(op: Op, primals: Any, tangents: Any) -> tuple[Any, Any]:
    outputs, tangents = apply(op, *primals), launches.split(op, tangents)[0]
    needed = tuple(t is not None and not isinstance(t, SymbolicZero) for t in tangents)
    found = jax.tree.map(lambda y: SymbolicZero(jax.typeof(y).to_tangent_aval()), outputs)
    if not any(needed):
        return outputs, found
    saved = launches.saved(op, primals, outputs, needed)
    accumulates = op.accumulates and (needed[0] or (not op.returns_x and needed[-1]))
    places = (0, -1) if accumulates else (0,)
    results = tuple((outputs[i].shape, outputs[i].dtype) for i in places)
    linear = _Linear(op, presence(saved), needed, primals[0].shape, results)
    given = [tangent for tangent, need in zip(tangents, needed, strict=True) if need]
    bound = _linear.bind(*(x for x in saved if x is not None), *given, linear=linear)
    for place, tangent in zip(places, bound, strict=True):
        found[place] = tangent
    return outputs, found


def _tangent(*operands: Any, linear: _Linear) -> Sequence[Any]:
    saved, tangents = operands[: -sum(linear.needed)], operands[-sum(linear.needed) :]
    backward = functools.partial(linear.gradients, binding.run_plainly, saved)
    return list(jax.vjp(backward, *(jnp.zeros(*y) for y in linear.results))[1](list(tangents)))


def _transpose(cotangents: Any, *operands: Any, linear: _Linear) -> Any:
    saved, tangents = operands[: -sum(linear.needed)], operands[-sum(linear.needed) :]
    skip = [gradient for gradient in cotangents[1:] if not isinstance(gradient, ad.Zero)]
    found = linear.gradients(binding.run, saved, ad.instantiate_zeros(cotangents[0]), *skip)
    asked = [g if ad.is_undefined_primal(t) else None for g, t in zip(found, tangents, strict=True)]
    return [*[None] * len(saved), *asked]


_linear = binding.define("keras_fastnorm_tangent", _tangent)
_linear.def_abstract_eval(lambda *_, linear: [jax.core.ShapedArray(*y) for y in linear.results])
ad.primitive_transposes[_linear] = _transpose


def with_gradient(function: Any, gradient: Any, x: Any, scale: Any) -> Any:
    custom = jax.custom_vjp(lambda x, scale: function(x))
    custom.defvjp(
        lambda x, scale: (custom(x, scale), scale), lambda scale, dy: (gradient(dy, scale), None)
    )
    return custom(x, scale)
