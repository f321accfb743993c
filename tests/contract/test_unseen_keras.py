"""Under a Keras newer than we know: stock's result where it differs, and our speed where not."""

import functools
import warnings

import keras
import pytest
from keras import layers
from models import residual, twins
from optimizer_table import COSTLY_RULES, EVERYTHING, Twins
from support import (
    BACKEND,
    BEST_ROUTE,
    LOSS,
    NormPair,
    assert_close,
    forward_backward,
    images,
    norm_rows,
    normal,
    optimizer_route,
    printed,
    residual_network,
)

from keras_fastnorm import FastNormCallback, convert, notices, optimizers, report
from keras_fastnorm.compat import graph_api, keras_api
from keras_fastnorm.ops import update_rules
from keras_fastnorm.patching import trust

X = normal((3, 8, 8, 3))


@pytest.fixture(autouse=True)
def newer(monkeypatch):
    monkeypatch.setattr(keras, "__version__", "3.99.0.dev2030")
    monkeypatch.setattr(trust, "_verdicts", {})
    monkeypatch.setattr(notices, "_warned", set())


@pytest.fixture
def rewrite(monkeypatch):
    """Replaces a method of Keras as a release would: we take it for Keras' own."""

    def install(cls, name, function):
        is_stock = keras_api.is_stock
        monkeypatch.setattr(cls, name, functools.wraps(getattr(cls, name))(function))
        monkeypatch.setattr(keras_api, "is_stock", lambda f: f is function or is_stock(f))
        return function

    return install


def notices_in(caught):
    return [str(w.message) for w in caught if "releases that we know" in str(w.message)]


def fitted(*callbacks):
    model = residual_network(fused=False)
    model.compile(keras.optimizers.Adam(0.01, epsilon=0.01), LOSS)
    model.fit(*images(), shuffle=False, verbose=0, callbacks=list(callbacks))
    return model


def test_an_unchanged_release_stays_fast_and_quiet():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = fitted(FastNormCallback(None))
    assert not notices_in(caught)
    assert norm_rows(model)[2][1:3] == (BEST_ROUTE, ("add", "relu"))
    assert optimizers.route_of(model.optimizer).name == optimizer_route(BEST_ROUTE)
    assert_close(model.weights, fitted().weights)


@COSTLY_RULES
def test_every_rule_passes_its_check(make):
    Twins(lambda: make(**EVERYTHING), [(3,)]).run(3).check(BEST_ROUTE)


def test_a_loss_scaler_passes_its_check():
    scaler = keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam())
    assert optimizers.is_fused(optimizers.FusedOptimizer(scaler))


@pytest.mark.skipif(BACKEND != "tensorflow", reason="elsewhere Adam's class has another update")
def test_another_formula_for_adam(rewrite, monkeypatch):
    adam, old = keras.optimizers.Adam, keras.optimizers.Adam.update_step
    new = rewrite(adam, "update_step", lambda o, g, v, rate: old(o, g, v, rate * 0.99))
    monkeypatch.setitem(update_rules._CLASSES, new, adam)
    with pytest.warns(UserWarning, match="3.99.0.dev2030 differs.*Adam's step") as caught:
        model = fitted(FastNormCallback(None), FastNormCallback(None))
    assert len(notices_in(caught)) == 1
    assert_close(model.weights, fitted().weights)
    assert "optimizer: stock (Keras 3.99" in printed(report(model))
    assert {row.route for row in norm_rows(model)} == {BEST_ROUTE}


@pytest.mark.slow_on("jax", "torch")
def test_another_graph_runner(rewrite):
    def run(graph, *args, **kwargs):
        outputs = old(graph, *args, **kwargs)
        return outputs * 1.01 if keras.ops.is_tensor(outputs) else outputs

    old = getattr(keras.Function, graph_api.RUN)
    rewrite(keras.Function, graph_api.RUN, run)
    model, stock = twins(residual, exact=True)
    with pytest.warns(UserWarning, match="how it runs a graph") as caught:
        convert(convert(model))
    assert len(notices_in(caught)) == 1
    assert_close(*(forward_backward(m, [X], training=True) for m in (model, stock)))
    assert {row[1:3] for row in norm_rows(model)} == {(BEST_ROUTE, ())}


@pytest.mark.slow_on("jax", "torch")
def test_a_private_name_that_is_gone(monkeypatch):
    monkeypatch.setattr(graph_api, "nodes_of", lambda graph: graph._renamed_nodes)
    with pytest.warns(UserWarning, match="how it runs a graph") as caught:
        model = fitted(FastNormCallback("mixed_bfloat16"))
    assert len(notices_in(caught)) == 1
    assert_close(model.weights, fitted().weights)


@pytest.mark.slow_on("jax", "torch")
def test_another_norm(rewrite):
    old = layers.BatchNormalization.call

    def call(self, inputs, training=None, mask=None):
        return old(self, inputs, training, mask) * 1.01

    rewrite(layers.BatchNormalization, "call", call)
    model, stock = twins(residual)
    with pytest.warns(UserWarning, match="its layers' results") as caught:
        convert(model)
        NormPair(X.shape, "relu").check(X, normal(X.shape, 1))
    assert len(notices_in(caught)) == 1
    assert_close(*(forward_backward(m, [X], training=True) for m in (model, stock)), 0)
    assert all(row.route == "stock" and "differs" in row.reason for row in norm_rows(model))


def test_a_new_option_that_is_in_use(monkeypatch):
    monkeypatch.setattr(keras_api, "_KNOWN_OPTIONS", keras_api._KNOWN_OPTIONS - {"center"})
    norms = [layers.BatchNormalization(center=center) for center in (True, False)]
    with pytest.warns(UserWarning, match="the option `center`"):
        model = convert(keras.Sequential([keras.Input((3,)), *norms]))
    assert [row.route for row in norm_rows(model)] == [BEST_ROUTE, "stock"]
