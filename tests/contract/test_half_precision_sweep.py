"""Tutorials' models learn in half precision as in float32, then save, resume and export."""

import functools

import keras
import numpy as np
import pytest
from support import BACKEND, assert_close, in_half, printed
from teaching_models import MODELS, gan, train_gan

from keras_fastnorm import FastNormCallback, report

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:mixed_float16 works on a CPU"),
    pytest.mark.filterwarnings("error:.*(overflowed float16|failed in mixed)"),
]


def trained(make, *callbacks):
    """The model, its data, and its first and last errors."""
    keras.utils.set_random_seed(1)
    model, x, y = make()
    if make is gan:
        return model, x, y, train_gan(model, x, y, callbacks)
    history = model.fit(x, y, epochs=30, shuffle=False, verbose=0, callbacks=list(callbacks))
    return model, x, y, [history.history["loss"][i] for i in (0, -1)]


@functools.cache
def stock_errors(make):
    return trained(make)[3]


def exported_output(model, x, folder):
    if BACKEND == "torch":
        import torch

        inputs = keras.tree.map_structure(keras.ops.convert_to_tensor, x)
        return torch.export.export(model, (inputs,), strict=False).module()(inputs)
    import tensorflow as tf

    model.export(folder, verbose=False)
    loaded = tf.saved_model.load(folder)  # it owns the variables
    return loaded.serve(x).numpy()


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
@pytest.mark.parametrize("make", MODELS)
def test_a_tutorials_model(make, policy, tmp_path, monkeypatch):
    model, x, y, (_, error) = trained(make, FastNormCallback(policy))
    first, stock = stock_errors(make)
    print(f"{make.__name__} {policy}: from {first:.4g} to {error:.4g}, stock {stock:.4g}")
    assert in_half(model) or "no convolution or dense layer between" in printed(report(model))
    assert stock < 0.7 * first
    assert error <= 1.25 * stock + 0.01 * first

    model.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    assert {layer.dtype_policy.name for layer in loaded._flatten_layers()} == {"float32"}
    assert_close(loaded.optimizer.variables, model.optimizer.variables, 0)
    x = keras.tree.map_structure(lambda a: a.astype("int32" if a.dtype == int else a.dtype), x)
    # JAX has read them, and TensorFlow's XLA would abort on one that it lacks.
    monkeypatch.delenv("XLA_FLAGS", raising=False)
    assert_close(exported_output(model, x, str(tmp_path / "export")), loaded(x), 1e-4)

    steps = int(loaded.optimizer.iterations.numpy())
    history = loaded.fit(x, y, epochs=3, verbose=0, callbacks=[FastNormCallback(policy)])
    assert int(loaded.optimizer.iterations.numpy()) > steps
    assert np.isfinite(history.history["loss"]).all()
