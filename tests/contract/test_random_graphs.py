"""Random models give stock's outputs, gradients and statistics, also after they are changed."""

import float64
import pytest
from keras import ops
from random_graphs import Builder
from subclassed_twins import written_out
from support import BACKEND, BEST_ROUTE, assert_close, forward_backward, normal, to_numpy

from keras_fastnorm import convert, report

QUICK = 12 if BACKEND == "jax" else 24  # XLA takes seconds to compile each
SEEDS = [pytest.param(n, marks=[pytest.mark.slow] * (n >= QUICK)) for n in range(400)]


def one_pass(side, x, training, traced):
    """The model's outputs are followed by how far its activations stayed from their kinks."""

    def call(x):
        side.margins[:] = [ops.ones(())]
        outputs = side.model(x, training=training)
        return outputs, ops.stop_gradient(ops.min(ops.stack(side.margins)))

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


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph(seed, native_for_any_shape, tmp_path):
    sides = functional, subclassed = Builder(seed, ours=True), Builder(seed, ours=True)
    subclassed.model = written_out(subclassed.model, tmp_path)
    with float64.reference():
        stock = Builder(seed, ours=False)
    for ours in sides:
        convert(ours.model)
    # Eagerly, JAX would compile every op by itself.
    traced = BACKEND == "jax" or seed % 3 > 0
    compare(sides, stock, training=True, traced=traced)
    assert {row.route for row in report(functional.model) if "norm" in row.layer} <= {BEST_ROUTE}
    assert fusions(subclassed.model) == fusions(functional.model)
    for side in (*sides, stock) * 2:
        side.change_something()
    compare(sides, stock, training=seed % 4 > 0, traced=traced)


def fusions(model):
    return sorted((row.route, row.fused_with) for row in report(model))
