"""Nothing locks a user in: `to_stock`, and the files of a converted model."""

import pickle

import keras
import numpy as np
import pytest
from keras import layers
from models import Subclassed, conv, functional, residual, twins
from support import (
    LOSS,
    assert_close,
    forward_backward,
    images,
    normal,
    randomize,
    residual_network,
    run_python,
)

from keras_fastnorm import FastNormCallback, convert, report, to_stock
from keras_fastnorm import FusedBatchNormalization as Fused

X = normal((3, 8, 8, 3))


def nested_and_shared():
    norm = Fused(activation="silu", momentum=0.5, name="shared")
    inner = keras.Sequential([conv(), norm, conv(), Fused(scale=False, name="shared_add")])
    return functional(lambda x: {"a": norm(conv()(inner(x)), residual=x) * 2, "b": x})


def unusual():
    prelu = Fused(activation=layers.PReLU("glorot_uniform"), activity_regularizer="l2")
    scale = layers.Normalization()
    model = keras.Sequential([keras.Input((8, 8, 3)), scale, prelu, Fused(trainable=False)])
    scale.adapt(X * 3 + 1)
    return model


@pytest.mark.parametrize("make", [lambda: residual_network(True), nested_and_shared, unusual])
@pytest.mark.slow_on("jax")
def test_the_same_results_from_stock_layers(make):
    model = randomize(make())
    stock = to_stock(model)
    assert "keras_fastnorm" not in stock.to_json()
    assert (type(stock), stock.name) == (type(model), model.name)
    assert not set(map(id, stock.weights)) & set(map(id, model.weights))
    assert [row.layer for row in report(stock)] == [row.layer for row in report(model)]
    assert_close(*(forward_backward(m, [X], training=True) for m in (stock, model)))
    assert_close(stock(X), model(X))
    assert_close(stock.losses, model.losses)


class Holder(layers.Layer):
    def __init__(self):
        super().__init__(name="holder")
        self.norm = Fused()

    def call(self, x):
        return self.norm(x)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (Subclassed, "Received: Subclassed"),
        (lambda: None, "Received: None"),
        (lambda: keras.Sequential([Fused()]), "Expected a built model"),
        (lambda: functional(Holder()), "Can't rewrite holder"),
    ],
)
def test_what_cannot_be_rewritten(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        to_stock(make())


@pytest.mark.slow_on("jax", "torch")
def test_files_load_without_this_package(tmp_path):
    converted = residual_network(fused=False)
    converted.compile("adam", LOSS)
    converted.fit(*images(), callbacks=[FastNormCallback("float32")], verbose=0)
    models = {"converted": converted, "stock": to_stock(randomize(residual_network(fused=True)))}
    for name, model in models.items():
        model.save(tmp_path / f"{name}.keras")
        model.save_weights(tmp_path / f"{name}.weights.h5")
        np.savez(tmp_path / f"{name}.npz", x=X, y=model.predict(X, verbose=0))
    script = """
        import sys, keras, numpy as np
        for stem in sys.argv[1:]:
            model, data = keras.saving.load_model(f"{stem}.keras"), np.load(f"{stem}.npz")
            blank = keras.models.clone_model(model)
            blank.load_weights(f"{stem}.weights.h5")
            for each in (model, blank):
                np.testing.assert_allclose(each.predict(data["x"], verbose=0), data["y"], atol=1e-4)
                print("same")
    """
    printed = run_python(script, *(tmp_path / name for name in models), package=False)
    assert printed.split() == ["same"] * 4


def test_stock_weights_load_into_a_converted_model(tmp_path):
    stock, model = twins(residual)[0], convert(residual())
    stock.save_weights(tmp_path / "m.weights.h5")
    model.load_weights(tmp_path / "m.weights.h5")
    assert_close(model(X), stock(X))
    assert_close(pickle.loads(pickle.dumps(model))(X), stock(X), 0)
