"""JAX's transformations work through the norm, and XLA has less to do than for stock."""

import jax
import jax.numpy as jnp
import keras
import pytest
from keras import layers
from support import (
    NormPair,
    assert_close,
    assert_no_less_accurate,
    exact_pass,
    hard_input,
    normal,
    to_numpy,
)

from keras_fastnorm import convert


def pure(layer, activation=lambda y: y):
    state = [v.value for v in layer.non_trainable_variables]
    return lambda weights, x: activation(layer.stateless_call(weights, state, x, training=True)[0])


def total(function):
    return lambda weights, x: jnp.sum(jnp.sin(function(weights, x)))


TRANSFORMS = {
    "forward mode": lambda f: jax.jacfwd(f, (0, 1)),
    "hessian": lambda f: jax.hessian(total(f), 1),
    "penalty": lambda f: jax.grad(total(jax.grad(total(f), 1)), (0, 1)),
    "vmap": lambda f: (
        lambda w, x: jax.vmap(jax.grad(total(f)), (None, 0))(w, jnp.stack([x, x * x]))
    ),
    "remat": lambda f: jax.grad(total(jax.checkpoint(f)), (0, 1)),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_transformations(route, transform):
    x = jnp.asarray(normal((3, 4, 2)))
    pair = NormPair(x.shape, "silu")
    weights = [v.value for v in pair.fused.trainable_variables]
    functions = pure(pair.fused), pure(pair.stock, pair.activation)
    assert_close(*(jax.jit(transform(f))(weights, x) for f in functions))


@pytest.mark.parametrize("case", ["large mean", "outlier"])
def test_no_less_accurate_than_stock_when_compiled(route, case):
    x = hard_input(case)
    pair, dy = NormPair(x.shape), normal(x.shape, 99)
    exact = exact_pass(pair.fused, x)

    def run(layer):
        def both(weights, x):
            y, backward = jax.vjp(pure(layer), weights, x)
            return y, backward(dy)

        return jax.tree.map(
            to_numpy, jax.jit(both)([v.value for v in layer.trainable_variables], x)
        )

    truth = exact.outputs, (exact.weight_gradients, exact.input_gradients[0])
    assert_no_less_accurate(run(pair.fused), run(pair.stock), truth)


@pytest.mark.parametrize("route", ["portable"], indirect=True)
def test_it_saves_and_moves_fewer_bytes_than_stock(route):
    x = jnp.asarray(normal((8, 32, 32, 16)))

    def costs(prepare):
        stack = [layers.Conv2D(16, 1), layers.BatchNormalization(), layers.ReLU()]
        model = prepare(keras.Sequential([keras.Input(x.shape[1:]), *stack]))
        weights, loss = [v.value for v in model.trainable_variables], total(pure(model))
        saved = sum(leaf.nbytes for leaf in jax.tree.leaves(jax.vjp(loss, weights, x)[1]))
        compiled = jax.jit(jax.grad(loss)).lower(weights, x).compile()
        return saved, compiled.cost_analysis()["bytes accessed"]

    for ours, stock in zip(costs(convert), costs(lambda model: model), strict=True):
        assert ours < stock
