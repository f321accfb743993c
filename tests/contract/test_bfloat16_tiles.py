"""With a tile for bfloat16, our products round their operands, and every tensor stays float32."""

import keras
import numpy as np
import pytest
from keras import layers
from support import BACKEND, LOSS, images, in_half, to_numpy

from keras_fastnorm import FastNormCallback, hardware, report
from keras_fastnorm.native import library, trials
from keras_fastnorm.native.trials import bfloat16_tile

pytestmark = pytest.mark.usefixtures("native_for_any_shape")
TILES = library.require().supported_tiles


def network():
    keras.utils.set_random_seed(0)
    stack = [layers.Conv2D(16, 3, name="first"), layers.BatchNormalization(name="norm")]
    stack += [layers.Conv2D(24, 3, 2, activation="silu", name="conv")]
    stack += [layers.DepthwiseConv2D(2, name="depthwise"), layers.Flatten()]
    stack += [layers.Dense(20, "tanh", name="dense"), layers.Dense(4, name="last")]
    return keras.Sequential([keras.Input((8, 8, 3)), *stack])


def update(model, *callbacks):
    """What one step adds to the weights."""
    before = np.concatenate([to_numpy(w).ravel() for w in model.trainable_weights])
    model.compile(keras.optimizers.SGD(1.0), LOSS, jit_compile=BACKEND == "jax")
    model.fit(*images(), shuffle=False, verbose=0, callbacks=list(callbacks))
    return np.concatenate([to_numpy(w).ravel() for w in model.trainable_weights]) - before


@pytest.mark.parametrize("tile", [tile for tile in TILES if tile != "avx512_bf16_stand_in"])
def test_a_step_is_closer_to_float32_than_stocks_bfloat16(tile, monkeypatch):
    monkeypatch.setattr(trials, "bfloat16_tile", lambda: tile)
    model, exact = network(), update(network())
    assert hardware.best_precision(model) == "mixed_bfloat16"
    ours = update(model, FastNormCallback("auto"))
    assert in_half(model) == {"conv", "dense"}
    assert {row.route for row in report(model).layers if "flatten" not in row.layer} == {"native"}
    assert "bfloat16[" not in "".join(report(model).programs)
    keras.config.set_dtype_policy("mixed_bfloat16")
    errors = [np.linalg.norm(found - exact) for found in (ours, update(network()))]
    assert 1e-4 * np.linalg.norm(exact) < errors[0] < errors[1]


def test_no_tile_is_used_unless_half_precision_was_asked_for(monkeypatch):
    monkeypatch.setattr(trials, "bfloat16_tile", lambda: "amx_stand_in")
    update(model := network(), FastNormCallback())
    assert not in_half(model)


@pytest.mark.parametrize("tile", ["", *TILES])
def test_each_tile_passes_the_check_of_its_results(tile):
    assert trials.is_right(tile)


@pytest.mark.parametrize(
    ("right", "seconds", "chosen", "neon"),
    [
        ({"", "wide", "narrow"}, {"": 1e-9, "wide": 1e-10}, "wide", ""),
        ({"narrow"}, {"": 10, "wide": 1, "narrow": 5}, "narrow", "failed its check"),
        ({"", "wide", "narrow"}, {"": 10, "wide": 9, "narrow": 11}, "", "the slower"),
    ],
)
def test_a_tile_must_be_right_and_faster(right, seconds, chosen, neon, monkeypatch):
    monkeypatch.setattr(library.Library, "supported_tiles", ["wide", "narrow", "a_stand_in"])
    monkeypatch.setattr(trials, "is_right", right.__contains__)
    monkeypatch.setattr(trials, "seconds", seconds.__getitem__)
    assert bfloat16_tile.__wrapped__() == chosen
    reason = trials.float32_reason.__wrapped__("neon")
    assert neon in reason if neon else not reason
