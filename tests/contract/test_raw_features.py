"""By default, features in the units that users have give stock's losses on any hardware."""

import keras
import numpy as np
import pytest
from half_precision_support import chain, fit
from keras import layers
from support import in_half, normal

import keras_fastnorm as fastnorm
from keras_fastnorm import hardware

RANDOM = np.random.default_rng(0)
PRICES = np.float32(RANDOM.uniform(90, 110, (32, 1)) + RANDOM.normal(0, 0.05, (32, 2)))
TEMPERATURES = np.float32(RANDOM.uniform(250, 320, (32, 1, 1, 1)) + normal((32, 4, 4, 1)) / 10)


def head():
    return [layers.Flatten(), layers.Dense(8, "tanh"), layers.Dense(8, "tanh"), layers.Dense(1)]


def prices():
    scale = layers.Normalization(axis=None)
    scale.adapt(PRICES)
    subtract = layers.Dense(1, use_bias=False, trainable=False)
    model = chain((2,), scale, subtract, *head())
    subtract.kernel.assign([[100.0], [-100.0]])
    return model, PRICES, 20 * (PRICES[:, :1] - PRICES[:, 1:])


def temperatures():
    difference = layers.Conv2D(1, (1, 2), use_bias=False, trainable=False)
    model = chain((4, 4, 1), difference, *head())
    difference.kernel.assign(np.float32([1, -1]).reshape(1, 2, 1, 1))
    return model, TEMPERATURES, TEMPERATURES[:, 0, 0] - TEMPERATURES[:, 0, 1]


def years():
    table = layers.Embedding(16, 1, trainable=False)
    model = chain((1,), table, layers.BatchNormalization(), *head(), dtype="int32")
    table.embeddings.assign(np.arange(2001.0, 2017.0)[:, None])
    ids = np.arange(32)[:, None] % 16
    return model, ids, np.float32(ids % 2)


def pressures(level=1013.0):
    """After a blank first batch."""
    x = level + normal((32, 4, 4, 1))
    x[:16] = 0
    first = layers.Conv2D(4, 1, use_bias=False), layers.LayerNormalization(axis=[1, 2])
    return chain((4, 4, 1), *first, *head()), x, normal((32, 1))


def phases():
    model = chain((1,), layers.Dense(4, dtype="float32"), layers.Activation("tanh"), *head())
    x = np.float32(np.arange(32)[:, None] / 8)
    return keras.models.clone_model(model), x, np.sin(x)


@pytest.fixture(params=["mixed_bfloat16", "mixed_float16"])
def fast_half(request, monkeypatch):
    monkeypatch.setattr(hardware, "best_precision", lambda model=None: request.param)
    return request.param


@pytest.mark.crossed
@pytest.mark.parametrize("make", [prices, temperatures, years, pressures, phases])
def test_a_seeded_fit_gives_stocks_losses(make, fast_half):
    def losses(*callbacks):
        keras.utils.set_random_seed(0)
        model, x, y = make()
        first = fit(model, x, y, *callbacks, optimizer="sgd", epochs=2)
        second = model.fit(x, y, 16, shuffle=False, verbose=0, callbacks=list(callbacks))
        assert not in_half(model)
        return first + second.history["loss"]

    # Float32's rounding of 300 is a ten-thousandth of the differences that are learned from.
    np.testing.assert_allclose(losses(fastnorm.FastNormCallback()), losses(), 2e-4)


def test_setup_leaves_the_precision(fast_half):
    assert fastnorm.setup().precision == "float32"
    model, x, y = pressures(100_000.0)
    assert np.isfinite(fit(model, x, y, fastnorm.FastNormCallback()))


def test_the_line_says_what_to_pass(fast_half, capsys):
    fit(*phases(), fastnorm.FastNormCallback())
    assert f'Pass precision="auto" to train in {fast_half}' in capsys.readouterr().err


def test_the_line_gives_no_advice_where_nothing_is_faster(capsys):
    fit(*phases(), fastnorm.FastNormCallback())
    assert "precision=" not in capsys.readouterr().err
