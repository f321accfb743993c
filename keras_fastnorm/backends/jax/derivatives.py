"""Gives a function a backward pass of native kernels, and keeps forward mode, unlike `custom_vjp`.

Its tangent is one linear primitive. Transposed, that is the backward pass. Run as it is, it is the
transpose of the backward pass in plain ops.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad

from keras_fastnorm.backends.jax import binding
from keras_fastnorm.native import requests
from keras_fastnorm.native.requests import SUM, Application, Run, Upstream


def _apply(application: Application, operands: Sequence[Any]) -> tuple[Sequence[Any], Any]:
    *outputs, passed = _call(application, *operands)
    return outputs, passed


def _differentiates(tensors: Sequence[Any]) -> bool:
    """It can't tell inside a `jit` that is differentiated from outside."""
    return any(type(x).__name__ in ("JVPTracer", "LinearizeTracer") for x in tensors)


BINDING = requests.Binding(_apply, _differentiates)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _call(application: Application, *operands: Any) -> list[Any]:
    outputs = binding.run(application.request(operands, prunes=True))
    if application.sums:
        return [*outputs[:SUM], outputs[SUM]]
    return [*outputs, operands[0] if application.passes_on else None]


class _Linear(NamedTuple):
    application: Application
    kept: tuple[bool | None, ...]
    needed: tuple[bool, ...]
    shape: tuple[int, ...]  # x's
    results: tuple[Any, ...]  # the shape and dtype of y, and of what is passed on

    def gradients(self, run: Run, kept: Any, dy: Any, skip: Any = None) -> list[Any]:
        up = Upstream(dy, skip, self.shape, self.needed)
        found = self.application.backward(run, requests.filled(self.kept, kept), up)
        return [gradient for gradient, need in zip(found, self.needed, strict=True) if need]


@functools.partial(_call.defjvp, symbolic_zeros=True)
def _jvp(application: Application, primals: Any, tangents: Any) -> tuple[Any, Any]:
    outputs, tangents = _call(application, *primals), application.split(tangents)[0]
    needed = tuple(t is not None and not isinstance(t, SymbolicZero) for t in tangents)
    found = jax.tree.map(lambda y: SymbolicZero(jax.typeof(y).to_tangent_aval()), outputs)
    if not any(needed):
        return outputs, found
    kept = application.keep(primals, outputs, needed)
    passes = application.passes_on and (needed[0] or (application.sums and needed[-1]))
    places = (0, -1) if passes else (0,)
    results = tuple((outputs[i].shape, outputs[i].dtype) for i in places)
    linear = _Linear(application, requests.marks(kept), needed, primals[0].shape, results)
    given = [tangent for tangent, need in zip(tangents, needed, strict=True) if need]
    bound = _linear.bind(*(x for x in kept if x is not None), *given, linear=linear)
    for place, tangent in zip(places, bound, strict=True):
        found[place] = tangent
    return outputs, found


def _tangent(*operands: Any, linear: _Linear) -> Sequence[Any]:
    kept, tangents = operands[: -sum(linear.needed)], operands[-sum(linear.needed) :]
    backward = functools.partial(linear.gradients, binding.run_plainly, kept)
    return list(jax.vjp(backward, *(jnp.zeros(*y) for y in linear.results))[1](list(tangents)))


def _transpose(cotangents: Any, *operands: Any, linear: _Linear) -> Any:
    kept, tangents = operands[: -sum(linear.needed)], operands[-sum(linear.needed) :]
    skip = [gradient for gradient in cotangents[1:] if not isinstance(gradient, ad.Zero)]
    found = linear.gradients(binding.run, kept, ad.instantiate_zeros(cotangents[0]), *skip)
    asked = [g if ad.is_undefined_primal(t) else None for g, t in zip(found, tangents, strict=True)]
    return [*[None] * len(kept), *asked]


_linear = binding.define("keras_fastnorm_tangent", _tangent)
_linear.def_abstract_eval(lambda *_, linear: [jax.core.ShapedArray(*y) for y in linear.results])
ad.primitive_transposes[_linear] = _transpose
