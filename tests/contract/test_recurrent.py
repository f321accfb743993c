"""LSTMs and GRUs run in our kernel, and give stock's outputs, states and gradients."""

import functools

import float64
import keras
import numpy as np
import pytest
from keras import layers, ops
from support import BACKEND, assert_close, forward_backward, normal, to_numpy
from twins import assert_same_pass, nodes, reasons, seeded, twins

from keras_fastnorm import FastNormCallback, backends, convert, report, revert

pytestmark = pytest.mark.usefixtures("native_for_any_shape")
X, UNITS = normal((5, 6, 3)), 9
CELLS = {
    "lstm": layers.LSTM,
    "gru": layers.GRU,
    "gru_reset_before": functools.partial(layers.GRU, reset_after=False),
}
# Masked at the end, at the start, in the middle, all over and nowhere.
MASK = np.array(
    [[c == "x" for c in row] for row in ("xxx...", "..xxxx", "x..x.x", "." * 6, "x" * 6)]
)
OPTIONS = {
    "plain": {},
    "backwards": {"go_backwards": True, "return_sequences": True, "use_bias": False},
    "states": {"return_state": True, "activation": "relu"},
    "zeros": {"return_sequences": True, "return_state": True, "zero_output_for_mask": True},
    "dropout": {"dropout": 0.3, "return_sequences": True},
    "both dropouts": {"dropout": 0.3, "recurrent_dropout": 0.4},
}


def model_of(layer, states=0, masked=False, steps=6):
    x, initial = keras.Input((steps, 3)), [keras.Input((UNITS,)) for _ in range(states)]
    mask = [keras.Input((steps,), dtype="bool")] * masked
    y = layer(x, initial_state=initial or None, **({"mask": mask[0]} if masked else {}))
    inputs = [x, *initial, *mask]
    return keras.Model(inputs if len(inputs) > 1 else x, y)


def state_count(cell):
    return 2 if cell == "lstm" else 1


@pytest.mark.crossed
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("masked", [True, False])
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("cell", CELLS)
def test_each_option(cell, options, masked, training):
    states = [normal((5, UNITS), n) for n in range(state_count(cell))]

    def make():
        return model_of(CELLS[cell](UNITS, **OPTIONS[options]), len(states), masked)

    traced = masked and training  # a traced inference call may be an export, and so runs stock
    ours = assert_same_pass(make, [X, *states], [MASK] * masked, training, traced=traced)
    assert len(nodes(ours, "recurrent")) == 1


@pytest.mark.parametrize("cell", CELLS)
def test_masks_and_dropout_in_training(cell):
    def make():
        options = {"dropout": 0.3, "recurrent_dropout": 0.4, "return_sequences": True}
        return model_of(CELLS[cell](UNITS, **options), state_count(cell), True)

    states = [normal((5, UNITS), n) for n in range(state_count(cell))]
    assert nodes(assert_same_pass(make, [X, *states], [MASK]), "recurrent")


@pytest.mark.crossed
@pytest.mark.parametrize("sequences", [True, False])
@pytest.mark.parametrize("merge", ["concat", "sum", "mul", "ave", None])
@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_both_directions(cell, merge, sequences):
    def make():
        layer = layers.Bidirectional(CELLS[cell](UNITS, return_sequences=sequences), merge)
        return model_of(layer, masked=sequences)

    assert len(nodes(assert_same_pass(make, [X], [MASK] * sequences), "recurrent")) == 2


def test_fit_on_padded_texts_of_changing_length():
    def make():
        first = layers.Bidirectional(layers.LSTM(4, return_sequences=True, dropout=0.2))
        stack = [layers.Embedding(9, 3, mask_zero=True), first, layers.GRU(5), layers.Dense(1)]
        return keras.Sequential([keras.Input((None,), dtype="int32"), *stack])

    def batches():
        for steps in (6, 4):
            yield np.int32(MASK * np.arange(1, 7))[:, :steps], X[:, 0, 0]

    def fit(model, *callbacks):
        model.compile("sgd", "mse", jit_compile=BACKEND == "jax")
        history = model.fit(batches(), verbose=0, shuffle=False, callbacks=callbacks).history
        return history, model.weights

    ours, stock = twins(make)
    assert [row.route for row in report(ours).layers][1:4] == ["native"] * 3
    assert_close(seeded(fit, ours, FastNormCallback()), seeded(fit, stock))
    assert len(nodes(ours, "recurrent")) == 3


@pytest.mark.parametrize("cell", ["lstm", pytest.param("gru", marks=pytest.mark.slow)])
def test_a_stateful_layer_carries_its_states_from_batch_to_batch(cell):
    if BACKEND == "torch" and keras.__version__.startswith("3.15"):
        pytest.skip("this Keras can't train a stateful layer, whose state it overwrites in place")

    def steps(model):
        model.compile("sgd", "mse", jit_compile=BACKEND == "jax")
        losses = [float(model.train_on_batch(X + n, normal((5, UNITS)))) for n in range(3)]
        return losses, model.variables

    ours, stock = twins(
        lambda: keras.Sequential([keras.Input((6, 3), 5), CELLS[cell](UNITS, stateful=True)])
    )
    assert_close(steps(ours), steps(stock))
    assert nodes(ours, "recurrent")


class Halving(layers.LSTMCell):
    def call(self, inputs, states, training=False):
        return super().call(inputs / 2, states, training)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: layers.RNN(Halving(UNITS)), "no kernel for a Halving"),
        (lambda: layers.LSTM(UNITS, "softsign"), "other than tanh and relu"),
        (lambda: layers.GRU(UNITS, recurrent_activation="hard_sigmoid"), "other than sigmoid"),
        (lambda: layers.GRU(UNITS, unroll=True), "`unroll` with a mask"),
    ],
)
def test_what_has_no_kernel_runs_as_stock_and_says_so(make, reason):
    ours, stock = twins(lambda: model_of(make(), masked=True))
    assert_close(ours([X, MASK]), stock([X, MASK]))
    assert reason in reasons(ours)
    assert not nodes(ours, "recurrent")


def test_another_route_runs_keras_own_loop(monkeypatch):
    monkeypatch.setenv("KERAS_FASTNORM_ROUTE", "portable")
    ours, stock = twins(lambda: model_of(layers.LSTM(UNITS, return_state=True), masked=True))
    assert_close(ours([X, MASK]), stock([X, MASK]), 0)
    assert [row.route for row in report(ours).layers] == ["stock"]


def test_a_converted_model_saves_and_reverts(tmp_path):
    ours, stock = twins(lambda: model_of(layers.Bidirectional(layers.LSTM(UNITS))))
    ours(X)
    ours.save(tmp_path / "model.keras")
    assert_close(keras.saving.load_model(tmp_path / "model.keras")(X), stock(X), 0)
    assert_close(revert(ours)(X), stock(X), 0)


@pytest.mark.crossed
@pytest.mark.parametrize("options", ["backwards", "zeros"])
@pytest.mark.parametrize("cell", CELLS)
def test_the_gradient_of_a_gradient(cell, options):
    """As a gradient penalty takes it. It runs the op's reference."""

    def penalty(model):
        def output(x):
            return ops.sum(ops.square(keras.tree.flatten(model([x, mask], training=True))[0]))

        def gradient(x):
            return backends.BACKEND.pullback(output, [x], ops.ones(()))[0]

        return forward_backward(model, [X], gradient, traced=BACKEND == "jax")

    mask = ops.convert_to_tensor(MASK)
    ours, stock = twins(lambda: model_of(CELLS[cell](UNITS, **OPTIONS[options]), masked=True))
    assert_close(penalty(ours), penalty(stock), 2e-5)
    assert nodes(ours, "recurrent")


@pytest.mark.slow_on("torch")  # whose stock loop runs in Python
@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_2000_steps_are_within_twice_stocks_error(cell):
    def make(**options):
        keras.utils.set_random_seed(0)
        return model_of(CELLS[cell](16, return_sequences=True, **options), steps=2000)

    ours, stock = convert(make()), make()
    with float64.reference():
        exact = make(recurrent_initializer="zeros")
    if exact.layers[1].compute_dtype != "float64":
        pytest.skip("this Keras has no float64 on this backend")
    exact.set_weights(stock.get_weights())
    x = normal((2, 2000, 3))
    passes = [forward_backward(m, [x], traced=True, training=True) for m in (ours, stock, exact)]
    assert nodes(ours, "recurrent")
    for found in zip(*map(keras.tree.flatten, passes), strict=True):
        *both, truth = map(to_numpy, found)
        our_error, their_error = (np.sqrt(np.mean((y - truth) ** 2)) for y in both)
        assert our_error <= 2 * their_error


@pytest.mark.skipif(BACKEND == "jax", reason="there every step is compiled")
def test_under_a_compiler(monkeypatch):
    if BACKEND == "torch":
        import torch

        monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))

    def step(model, compiled):
        model.compile("sgd", "mse", jit_compile=compiled)
        return model.train_on_batch(X[:, :2], normal((5, UNITS))), model.weights

    ours, stock = twins(lambda: model_of(layers.GRU(UNITS), steps=2))
    assert_close(step(ours, True), step(stock, False))


@pytest.mark.skipif(BACKEND != "tensorflow", reason="it loads a SavedModel")
def test_an_export_holds_no_op_of_ours(tmp_path):
    ours, stock = twins(lambda: model_of(layers.Bidirectional(layers.LSTM(UNITS))))
    ours(X)
    ours.export(tmp_path / "model", verbose=False)
    assert b"FastNorm" not in (tmp_path / "model" / "saved_model.pb").read_bytes()
    assert_close(layers.TFSMLayer(tmp_path / "model")(X), stock(X))
