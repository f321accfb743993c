"""Thirty steps from one seed give stock's losses and weights."""

import keras
import pytest
from support import LOSS, assert_close, images, optimizer_route, residual_network, route_of

from keras_fastnorm import FusedOptimizer, optimizers


def train(model, optimizer):
    model.compile(optimizer, LOSS, jit_compile=keras.backend.backend() == "jax")
    x, y = images(48)
    batches = (slice(16 * (step % 3), 16 * (step % 3 + 1)) for step in range(30))
    return [float(model.train_on_batch(x[b], y[b])) for b in batches], model.get_weights()


def sgd():
    return keras.optimizers.SGD(0.01, momentum=0.9, weight_decay=1e-4)


@pytest.fixture(scope="module")
def stock():
    return train(residual_network(fused=False), sgd())


def test_training_follows_stock(route, stock):
    model = residual_network(fused=True)
    losses, weights = train(model, FusedOptimizer(sgd()))
    assert route_of(model.get_layer("b2")) == route
    assert optimizers.route_of(model.optimizer).name == optimizer_route(route)
    assert losses[-1] < 0.7 * losses[0]
    assert_close((losses, weights), stock, 1e-4)
