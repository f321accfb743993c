"""Thirty steps from one seed give stock's losses and weights."""

import keras
import numpy as np
import pytest
from keras import layers
from support import LOSS, assert_close, images, optimizer_route, residual_network, route_of
from twins import nodes, seeded

from keras_fastnorm import FusedOptimizer, convert, optimizers

WORDS, TOKENS, WIDTH = 1030, 12, 16
TEXT = np.random.default_rng(0).integers(1, 20, (48, TOKENS + 1), np.int32)


def train(model, optimizer, data=None):
    model.compile(optimizer, LOSS, jit_compile=keras.backend.backend() == "jax")
    x, y = data or images(48)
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


def encoder():
    tokens = keras.Input((TOKENS,), dtype="int32")
    x = layers.Embedding(20, WIDTH)(tokens)
    y = layers.MultiHeadAttention(2, 8, dropout=0.1)(x, x)
    x = layers.LayerNormalization()(x + layers.Dropout(0.1)(y))
    y = layers.Dense(WIDTH)(layers.Dense(32, "gelu")(x))
    x = layers.LayerNormalization()(x + layers.Dropout(0.1)(y))
    return keras.Model(tokens, layers.Dense(20)(x))


def decoder():
    tokens = keras.Input((TOKENS,), dtype="int32")
    x = layers.Embedding(WORDS, WIDTH)(tokens)
    y = layers.RMSNormalization()(x)
    x = x + layers.GroupQueryAttention(4, 4, 2, dropout=0.1)(y, y, use_causal_mask=True)
    y = layers.RMSNormalization()(x)
    y = layers.Dense(WIDTH)(layers.Dense(32, "silu")(y) * layers.Dense(32)(y))
    return keras.Model(tokens, layers.Dense(WORDS)(x + layers.Dropout(0.1)(y)))


@pytest.mark.parametrize(
    ("make", "labels", "kernels"),
    [
        (encoder, TEXT[:, :-1], ["attention", "dropout", "sample_norm"]),
        (decoder, TEXT[:, 1:], ["attention", "dropout", "gate", "head"]),
    ],
)
def test_a_transformer_with_dropout_follows_stock(make, labels, kernels, native_for_any_shape):
    def optimizer():
        return keras.optimizers.SGD(0.05, momentum=0.9)

    ours, stock, data = convert(seeded(make)), seeded(make), (TEXT[:, :-1], labels)
    found = losses, _ = seeded(train, ours, FusedOptimizer(optimizer()), data)
    assert [name for name in kernels if nodes(ours, name)] == kernels
    assert losses[-1] < 0.7 * losses[0]
    assert_close(found, seeded(train, stock, optimizer(), data), 1e-4)
