"""A converted model gives stock's results, and `report` tells what ran."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from models import KINDS, Norm, Subclassed, conv, functional, residual, twins
from support import (
    LOSS,
    assert_close,
    forward_backward,
    images,
    norm_rows,
    normal,
    residual_network,
)

from keras_fastnorm import FastNormCallback, FusedOptimizer, convert, report, revert
from keras_fastnorm.graph import choices

X = normal((3, 8, 8, 3))


def check(make, *inputs, training=True, tolerance=1e-5, prepare=lambda model: None):
    """Compares with stock, and gives the report, which must be what was predicted."""
    model, stock = twins(make, exact=True)
    prepare(model), prepare(stock)
    predicted = norm_rows(convert(model))
    call = lambda m: lambda *xs: m(xs[0] if len(xs) == 1 else list(xs), training=training)  # noqa: E731
    assert_close(*(forward_backward(m, inputs or [X], call(m)) for m in (model, stock)), tolerance)
    assert norm_rows(model) == predicted
    return {row.layer: row for row in predicted}


@pytest.mark.parametrize("make", KINDS)
@pytest.mark.parametrize("training", [True, False])
def test_kinds_of_model(route, make, training):
    rows = check(make, training=training)
    assert {name: row.fused_with for name, row in rows.items()} == KINDS[make]
    assert {row.route for row in rows.values()} == {route}


FUSED = {
    "relu": lambda: layers.ReLU(),
    "capped_relu(1.5)": lambda: layers.ReLU(1.5),
    "leaky_relu(0.25)": lambda: layers.ReLU(negative_slope=0.25),
    "leaky_relu(0.3)": lambda: layers.LeakyReLU(),
    "leaky_relu(0.5)": lambda: lambda x: ops.leaky_relu(x, 0.5),
    "relu6": lambda: lambda x: keras.activations.relu(x, max_value=6),
    "silu": lambda: layers.Activation("swish"),
    "hard_silu": lambda: ops.hard_silu,
}


@pytest.mark.parametrize("name", FUSED)
def test_activations(route, name):
    rows = check(lambda: functional(lambda x: FUSED[name]()(Norm(name="n")(x))))
    assert rows["n"].fused_with == (name,)


class OwnRelu(layers.ReLU):
    def call(self, x):
        return super().call(x) + 1


LEFT = {
    "has a threshold": lambda y, x: layers.ReLU(threshold=0.5)(y),
    "both a cap and a slope": lambda y, x: layers.ReLU(2.0, 0.1)(y),
    "has no kernel (tanh)": lambda y, x: layers.Activation("tanh")(y),
    "is a subclass (OwnRelu)": lambda y, x: OwnRelu()(y),
    "activity regularizer": lambda y, x: layers.ReLU(activity_regularizer="l2")(y),
    "computes in bfloat16": lambda y, x: layers.ReLU(dtype="bfloat16")(y),
    "has 3 inputs": lambda y, x: layers.Add()([y, x, x * x]),
    "broadcasts": lambda y, x: layers.Add()([y, layers.GlobalMaxPooling2D(keepdims=True)(x)]),
    "adds a constant": lambda y, x: y + 1.5,
    "used elsewhere": lambda y, x: y + y,
}


@pytest.mark.parametrize("reason", LEFT)
def test_what_is_not_fused_is_reported(reason):
    make = lambda: functional(lambda x: LEFT[reason](Norm(name="n")(x), x))  # noqa: E731
    row = check(make, tolerance=2.0**-7 if "bfloat16" in reason else 1e-5)["n"]
    assert row.fused_with == ()
    assert reason in row.reason


def test_only_one_add_is_fused():
    row = check(lambda: functional(lambda x: layers.ReLU()(Norm(name="n")(x) + x + x)))["n"]
    assert row.fused_with == ("add",)
    assert "second add" in row.reason


def test_activity_regularizers_see_the_real_outputs():
    def make():
        first = lambda x: layers.ReLU()(Norm(activity_regularizer="l2")(x))  # noqa: E731
        return functional(lambda x: layers.ReLU(activity_regularizer="l1")(Norm()(first(x))))

    model, stock = twins(make)
    convert(model)(X), stock(X)
    assert len(stock.losses) == 2
    assert_close(model.losses, stock.losses)


class OwnNorm(Norm):
    pass


def test_a_subclass_of_the_norm_is_left_alone():
    rows = check(lambda: functional(lambda x: layers.ReLU()(OwnNorm(name="n")(x))))
    assert rows["n"] == (
        "n",
        "stock",
        (),
        "a subclass (OwnNorm). Hold Keras' layer in a layer of your own, in place of "
        "subclassing it.",
    )


def test_frozen_stays_frozen(route):
    def freeze(model):
        model.get_layer("last").trainable = False

    assert check(residual, prepare=freeze)["last"].fused_with == ("add", "relu6")


def test_later_changes_to_a_layer_take_effect():
    model, stock = twins(residual)
    convert(model)(X)
    for each in (model, stock):
        each.get_layer("act").activation = keras.activations.tanh
        each.get_layer("stem").trainable = False
    assert_close(*(forward_backward(m, [X], training=True) for m in (model, stock)))


def test_masks_reach_the_norm_and_pass_on(route):
    def make():
        inputs = keras.Input((5, 3))
        x = layers.Masking()(inputs)
        x = layers.ReLU()(layers.Add()([Norm()(x), x]))
        return keras.Model(inputs, layers.GlobalAveragePooling1D()(x))

    x = normal((4, 5, 3)) * np.float32([1, 1, 1, 0, 0])[:, None]
    model, stock = twins(make)
    assert_close(*(forward_backward(m, [x], training=True) for m in (convert(model), stock)))


def test_mixed_precision(route):
    keras.config.set_dtype_policy("mixed_bfloat16")
    model, stock = twins(residual)
    outputs = convert(model)(X, training=True), stock(X, training=True)
    assert outputs[0].dtype == outputs[1].dtype
    assert_close(*outputs, 2.0**-6)
    assert [row.fused_with for row in norm_rows(model)] == list(KINDS[residual].values())


def test_the_model_looks_as_it_did():
    model, stock = twins(residual)
    before = model.to_json(), list(model.layers), [id(w) for w in model.weights]
    assert convert(convert(model)) is model
    assert (model.to_json(), model.layers, [id(w) for w in model.weights]) == before
    for name in ("stem", "last", "sum"):
        ours, theirs = (keras.Model(m.input, m.get_layer(name).output) for m in (model, stock))
        assert_close(ours(X), theirs(X))
        assert_close(convert(ours)(X), theirs(X))
    assert keras.models.clone_model(model).count_params() == model.count_params()


def test_other_models_are_not_touched():
    model, other = twins(residual)
    convert(model)
    other(X)
    assert {row.route for row in norm_rows(other)} == {"stock"}
    assert choices.last(other.get_layer("stem")) is None


@pytest.mark.parametrize(
    "make", [Subclassed, lambda: keras.Sequential([conv(), Norm(name="block"), layers.ReLU()])]
)
def test_a_model_that_is_not_built_yet(make):
    model, stock = convert(make()), make()
    model(X), stock(X)
    model.set_weights(stock.get_weights())
    assert_close(model(X, training=True), stock(X, training=True))
    assert "block" in [row.layer for row in norm_rows(model)]
    assert "stock" not in [row.route for row in norm_rows(model)]


def test_layers_added_to_a_sequential_model_later():
    model = convert(keras.Sequential([keras.Input((8, 8, 3)), conv()]))
    model.add(Norm())
    model.add(layers.ReLU())
    model(X, training=True)
    assert [row.fused_with for row in norm_rows(model)] == [("relu",)]


def fit(model, *callbacks):
    options = {"batch_size": 8, "epochs": 2, "shuffle": False, "verbose": 0}
    return model.fit(*images(), callbacks=list(callbacks), **options).history["loss"]


def compiled(**options):
    model = residual_network(fused=False)
    model.compile(keras.optimizers.SGD(0.01, 0.9), LOSS, **options)
    return model


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.crossed
def test_the_callback_converts_a_model_that_was_fitted_before(route, eager, capsys):
    model, stock = compiled(run_eagerly=eager), compiled(run_eagerly=eager)
    fit(model), fit(stock)
    assert_close(fit(model, FastNormCallback("float32")), fit(stock))
    assert_close(model.weights, stock.weights)
    assert choices.last(model.get_layer("b2")).fused_with == ("add", "relu")
    assert f"norms 5 {route}" in capsys.readouterr().err


def test_the_callback_can_leave_the_norms():
    model = compiled()
    fit(model, FastNormCallback(convert=False))
    assert {row.route for row in norm_rows(model)} == {"stock"}


@pytest.mark.filterwarnings("ignore:mixed_float16 works on a CPU")
def test_revert_undoes_the_callback_too():
    model, stock = compiled(), compiled()
    optimizer, config = model.optimizer, model.to_json()
    fit(model, FastNormCallback("mixed_float16"))
    assert revert(revert(model)) is model
    assert (model.optimizer, model.to_json()) == (optimizer, config)
    assert report(model).notes[-1] == "optimizer: stock"
    assert not [
        v
        for x in model.layers
        for v in vars(x).values()
        if hasattr(v, "__wrapped__") and "fastnorm" in v.__code__.co_filename
    ]

    stock.optimizer.build(stock.trainable_variables)
    for ours, theirs in zip(
        model.weights + optimizer.variables, stock.weights + stock.optimizer.variables, strict=True
    ):
        theirs.assign(ours.numpy())
    assert fit(model) == fit(stock)
    assert choices.last(model.get_layer("b2")) is None


def test_revert_leaves_an_optimizer_that_the_user_fused():
    model = compiled()
    FusedOptimizer(model.optimizer)
    fit(model, FastNormCallback())
    assert report(revert(model)).notes[-1] != "optimizer: stock"


def test_the_report_prints_as_a_table():
    found = report(convert(compiled()))
    lines = str(found.layers).splitlines()
    assert lines[0].split() == ["layer", "route", "fused_with", "reason"]
    lines = [line for line in lines if line.split()[0] in ("layer", "stem", "a1", "a2", "b1", "b2")]
    lines.append(str(found).splitlines()[-1])
    assert [line.split()[0] for line in lines[1:]] == ["stem", "a1", "a2", "b1", "b2", "optimizer:"]
    assert "add + relu" in lines[3]
    assert [row.fused_with for row in norm_rows(residual_network(fused=True))][1:3] == [
        ("relu",),
        ("add", "relu"),
    ]


@pytest.mark.parametrize("function", [convert, revert, report])
def test_not_a_model(function):
    with pytest.raises(TypeError, match=r"Received: 'model\.keras'"):
        function("model.keras")
