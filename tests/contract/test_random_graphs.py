"""Random models give stock's outputs, gradients and statistics, also after they are changed."""

import keras
import pytest
from keras import ops
from random_graphs import Builder
from support import BACKEND, BEST_ROUTE, assert_close, forward_backward, normal, to_numpy

from keras_fastnorm import convert, report

QUICK = 12 if BACKEND == "jax" else 24  # XLA takes seconds to compile each
SEEDS = [pytest.param(n, marks=[pytest.mark.slow] * (n >= QUICK)) for n in range(400)]


def with_plain_layouts(name):
    """In float64, the gradients of PyTorch's convolutions fail on some channels-last shapes."""
    import torch

    def convolve(x, weight, *args, **kwargs):
        if x.dtype == torch.float64:
            x, weight = (t.clone(memory_format=torch.contiguous_format) for t in (x, weight))
        return getattr(torch, name)(x, weight, *args, **kwargs)

    return convolve


@pytest.fixture
def exact_dtype(monkeypatch):
    """The widest in which Keras convolves. On JAX, float64 would last for the whole process."""
    if BACKEND == "torch" and hasattr(keras.config, "set_x64_mode"):
        for name in (f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)):
            monkeypatch.setattr(f"torch.nn.functional.{name}", with_plain_layouts(name))
        mode = keras.config.x64_mode()
        keras.config.set_x64_mode("explicit_x64")
        yield "float64"
        keras.config.set_x64_mode(mode)
    else:
        yield "float64" if BACKEND == "tensorflow" else "float32"


def one_pass(side, x, training, traced):
    """The model's outputs are followed by how far its activations stayed from their kinks."""

    def call(x):
        side.margins[:] = [ops.ones(())]
        outputs = side.model(x, training=training)
        return outputs, ops.stop_gradient(ops.min(ops.stack(side.margins)))

    found = forward_backward(side.model, [x], call, traced=traced)
    return found._replace(outputs=found.outputs[0]), to_numpy(found.outputs[1])


def compare(ours, stock, **options):
    weights = stock.model.get_weights()
    for seed in range(20):
        stock.model.set_weights(weights)
        x = normal(stock.shape, seed)
        expected, margin = one_pass(stock, x, **options)
        if margin > 1e-5:  # else rounding may flip a gradient
            assert_close(one_pass(ours, x, **options)[0], expected, 5e-5)
            return
    # Some value sits at a kink whatever the input, so there is no gradient to judge.
    found = one_pass(ours, x, **options)[0]
    assert_close((found.outputs, found.state), (expected.outputs, expected.state), 5e-5)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph(seed, native_for_any_shape, exact_dtype):
    ours = Builder(seed, ours=True)
    keras.config.set_dtype_policy(exact_dtype)
    stock = Builder(seed, ours=False)
    convert(ours.model)
    # Eagerly, JAX would compile every op by itself.
    traced = BACKEND == "jax" or seed % 3 > 0
    compare(ours, stock, training=True, traced=traced)
    assert {row.route for row in report(ours.model) if "norm" in row.layer} <= {BEST_ROUTE}
    for side in (ours, stock) * 2:
        side.change_something()
    compare(ours, stock, training=seed % 4 > 0, traced=traced)
