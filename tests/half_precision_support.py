"""Small models, and short ways to train them."""

import keras
import numpy as np
import pytest
from support import in_half, normal

from keras_fastnorm import FastNormCallback

HALVES = pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])


def dense(name, units=4, **options):
    return keras.layers.Dense(units, name=name, **options)


def chain(shape, *stack, dtype=None):
    return keras.Sequential([keras.Input(shape, dtype=dtype), *stack])


def fit(model, x, y, *callbacks, loss="mse", optimizer="adam", steps_per_execution=1, **options):
    model.compile(optimizer, loss, steps_per_execution=steps_per_execution)
    options = {"batch_size": 16, "shuffle": False, "verbose": 0, **options}
    return model.fit(x, y, callbacks=list(callbacks), **options).history["loss"]


def narrowed(model):
    """The layers that run in half precision when it is asked for."""
    FastNormCallback("mixed_bfloat16").set_model(model)
    x = normal((2, *model.input_shape[1:]))
    assert np.isfinite(model.predict_on_batch(x)).all()
    return in_half(model)
