"""Random models give stock's outputs, gradients and statistics, also after they are changed."""

import float64
import keras
import numpy as np
import pytest
from keras import layers, ops
from random_graphs import MOVES, SEQUENCE_MOVES, Builder
from subclassed_twins import written_out
from support import BACKEND, BEST_ROUTE, assert_close, forward_backward, norm_rows, normal, to_numpy
from twins import nodes

from keras_fastnorm import Predictor, convert, report

QUICK = 12 if BACKEND == "jax" else 24  # XLA takes seconds to compile each


def seeds(count, quick, *others):
    marks = [[pytest.mark.slow] * (n >= quick) for n in range(count)]
    return [pytest.param(n, *others, marks=marks[n]) for n in range(count)]


def one_pass(side, x, training, traced):
    """The model's outputs are followed by how far its activations stayed from their kinks."""

    def call(x):
        side.margins[:] = [ops.ones(())]
        outputs = side.model(x, training=training)
        return outputs, ops.stop_gradient(ops.min(ops.stack(side.margins)))

    side.reseed()
    found = forward_backward(side.model, [x], call, traced=traced)
    return found._replace(outputs=found.outputs[0]), to_numpy(found.outputs[1])


def compare(sides, stock, **options):
    weights = stock.model.get_weights()
    for seed in range(20):
        stock.model.set_weights(weights)
        x = normal(stock.shape, seed)
        expected, margin = one_pass(stock, x, **options)
        if margin > 1e-5:  # else rounding may flip a gradient
            break
    for ours in sides:
        found = one_pass(ours, x, **options)[0]
        if margin > 1e-5:
            assert_close(found, expected, 5e-5)
        else:  # some value sits at a kink whatever the input, so there is no gradient to judge
            assert_close((found.outputs, found.state), (expected.outputs, expected.state), 5e-5)


@pytest.mark.parametrize(
    ("seed", "moves"), [*seeds(400, QUICK, MOVES), *seeds(100, QUICK // 4, SEQUENCE_MOVES)]
)
def test_a_random_graph(seed, moves, native_for_any_shape, tmp_path):
    sides = functional, subclassed = Builder(seed, True, moves), Builder(seed, True, moves)
    subclassed.model = written_out(subclassed.model, tmp_path)
    with float64.reference():
        stock = Builder(seed, False, moves)
    for ours in sides:
        convert(ours.model)
    # Eagerly, JAX would compile every op by itself.
    traced = BACKEND == "jax" or seed % 3 > 0
    compare(sides, stock, training=True, traced=traced)
    assert {row.route for row in norm_rows(functional.model) if "norm" in row.layer} <= {BEST_ROUTE}
    assert fusions(subclassed.model) == fusions(functional.model)
    check_predictor(sides[seed % 2], stock)
    for side in (*sides, stock) * 2:
        side.change_something()
    compare(sides, stock, training=seed % 4 > 0, traced=traced)


@pytest.mark.parametrize("seed", seeds(30, 1))
def test_a_random_graph_under_a_large_head(seed, native_for_any_shape):
    def step(ours):
        side, head = Builder(seed, ours, SEQUENCE_MOVES), layers.Dense(1030)
        model = keras.Model(side.model.input, head(side.model.outputs[0]))
        head.set_weights([normal(weight.shape, seed) for weight in head.weights])
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        (convert(model) if ours else model).compile("sgd", loss, jit_compile=BACKEND == "jax")
        labels = np.random.default_rng(seed).integers(0, 1030, (2, *model.output_shape[1:-1]))
        side.reseed()
        found = model.train_on_batch(normal((2, *side.shape[1:]), seed), labels), head.weights
        assert bool(nodes(model, "head")) == ours
        return found

    assert_close(step(True), step(False), 5e-5)


def check_predictor(ours, stock):
    """Its second call runs the plan, on other values."""
    predictor, x = Predictor(ours.model), normal(stock.shape)
    predictor(x + 1)
    assert_close(predictor(x), stock.model(x), 5e-5)
    assert "of the framework's calls" in report(predictor).notes[0]


def fusions(model):
    return sorted((row.route, row.fused_with) for row in norm_rows(model))
