"""`report(model).layers`, and the summary that a report prints."""

import re

import keras
import pytest
from keras import layers
from models import KINDS, Norm, functional, residual
from support import BEST_ROUTE, normal

from keras_fastnorm import convert, report


def assert_fits_a_screen(found):
    lines = str(found).splitlines()
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 100


@pytest.mark.parametrize("make", KINDS)
def test_every_computing_layer_has_one_row(make):
    model = convert(make())
    found = report(model)
    computing = [
        layer.name
        for layer in model._flatten_layers()
        if not isinstance(layer, keras.Model | layers.InputLayer)
    ]
    assert sorted(row.layer for row in found.layers) == sorted(computing)
    assert set(found) <= set(found.layers)
    assert all(row.reason for row in found.layers if row.route == "stock")


def test_a_merged_layer_names_the_norm_that_runs_it():
    rows = {row.layer: row[1:] for row in report(convert(residual())).layers}
    assert rows["act"] == (BEST_ROUTE, ("stem",), "")
    assert rows["sum"] == (BEST_ROUTE, ("last",), "")


def test_a_model_that_is_not_converted():
    found = report(residual())
    assert {row.route for row in found.layers} == {"stock"}
    assert "3 BatchNormalization: not converted" in str(found)


@pytest.mark.slow_on("jax", "torch")
def test_mobilenet_fits_one_screen():
    model = keras.applications.MobileNetV2((32, 32, 3), 0.35, weights=None)
    found = report(convert(model))
    assert len(found.layers) == len(model.layers) - 1
    assert_fits_a_screen(found)
    assert re.search(f"52  BatchNormalization +{BEST_ROUTE}", str(found))


def test_the_summary_names_the_types_that_are_left_alone():
    def body(x):
        for _ in range(3):
            x = layers.ReLU()(Norm()(layers.PReLU()(x)))
        return layers.UpSampling2D()(x)

    model = convert(functional(body))
    model(normal((2, 8, 8, 3)), training=True)
    printed = str(report(model))
    assert "Left to Keras, with weights: 3 PReLU" in printed
    assert "Left to Keras, without weights: 1 UpSampling2D" in printed


def test_many_reasons_still_fit_one_screen():
    def body(x):
        for name in ("tanh", "celu", "elu", "selu", "mish", "softplus", "softsign", "sigmoid") * 2:
            x = layers.Activation(name)(Norm()(x))
        return x

    found = report(convert(functional(body)))
    assert_fits_a_screen(found)
    assert "more reasons, in the report's `layers`" in str(found)
