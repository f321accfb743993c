"""Checks one training step of the fused layer and optimizer against float64 NumPy."""

from typing import Any, NamedTuple

import keras
import numpy as np

from keras_fastnorm import optimizers
from keras_fastnorm.graph import choices
from keras_fastnorm.layers import FusedBatchNormalization
from keras_fastnorm.ops.kernels import Route

_BOUNDS = {"float32": 2e-5, "mixed_float16": 4e-3, "mixed_bfloat16": 3e-2}
_SHAPE = (8, 9, 9, 20)
_AXES = (0, 1, 2)
_RATE, _MOMENTUM, _EPSILON = 0.1, 0.5, 1e-3


class Outcome(NamedTuple):
    error: float  # the largest, relative to each quantity's size
    passed: bool
    norm: Route
    optimizer: Route


class _Probe(keras.Layer):
    """Adds a zero weight of the batch's shape, whose update shows the norm's input gradient."""

    def build(self, shape: Any) -> None:
        self.offset = self.add_weight(_SHAPE, "zeros")

    def call(self, x: Any) -> Any:
        return x + self.offset


def run(policy: str = "float32", jit: bool = False) -> Outcome:
    x, residual, weights = np.random.default_rng(0).normal(0.5, 1, (3, *_SHAPE)).astype("float32")
    inputs = [keras.Input(batch_shape=_SHAPE) for _ in range(2)]
    probe = _Probe(dtype="float32")
    norm = FusedBatchNormalization(
        momentum=_MOMENTUM, epsilon=_EPSILON, activation="silu", dtype=policy
    )
    model = keras.Model(inputs, norm(probe(inputs[0]), residual=inputs[1]))
    # With an epsilon this large, Adam's first step keeps the gradient's size.
    optimizer = optimizers.FusedOptimizer(keras.optimizers.Adam(_RATE, epsilon=1.0))
    jit = jit or keras.backend.backend() == "jax"
    model.compile(optimizer, lambda w, y: keras.ops.sum(w * y), jit_compile=jit)
    loss = model.train_on_batch([x, residual], weights)
    actual = [loss, *probe.get_weights(), *norm.get_weights()]
    exact = _exact(*(np.float64(a) for a in (x, residual, weights)))
    errors = [np.abs(a - e).max() / np.abs(e).max() for a, e in zip(actual, exact, strict=True)]
    error = float(np.max(errors))
    choice = choices.last(norm)
    routes = choice.route if choice else Route("stock"), optimizers.route_of(optimizer)
    return Outcome(error, error <= _BOUNDS[policy], *routes)


def _exact(x: Any, residual: Any, weights: Any) -> list[Any]:
    mean, variance = x.mean(_AXES), x.var(_AXES)
    inverse = (variance + _EPSILON) ** -0.5
    unit = (x - mean) * inverse
    z = unit + residual
    sigmoid = 1 / (1 + np.exp(-z))
    g = weights * sigmoid * (1 + z * (1 - sigmoid))
    dx = inverse * (g - g.mean(_AXES) - unit * (g * unit).mean(_AXES))

    def step(gradient: Any) -> Any:
        return -_RATE * gradient / (np.abs(gradient) + 1 / np.sqrt(1 - 0.999))

    return [
        np.sum(weights * z * sigmoid),
        *(step(dx), 1 + step((g * unit).sum(_AXES)), step(g.sum(_AXES))),
        *((1 - _MOMENTUM) * mean, _MOMENTUM + (1 - _MOMENTUM) * variance),
    ]
