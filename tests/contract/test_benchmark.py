"""`benchmark` on a live model. No test looks at a timing."""

import keras
import numpy as np
import pytest
from keras import layers
from models import Gan
from support import (
    BACKEND,
    LOSS,
    assert_close,
    images,
    norm_rows,
    optimizer_route,
    residual_network,
)

from keras_fastnorm import FastNormCallback, FusedOptimizer, benchmark, optimizers, report
from keras_fastnorm.graph import choices
from keras_fastnorm.tools.timing import pairing

X, Y = images(8)


@pytest.fixture(autouse=True)
def one_step_a_turn(monkeypatch):
    timer = pairing.timer
    monkeypatch.setattr(pairing, "timer", lambda step: timer(step, 0))


class Swirl(layers.Layer):
    """It has no config, so the model can't be copied."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def call(self, x):
        return self.function(x)


def network():
    stack = [layers.Conv2D(16, 3), layers.BatchNormalization(name="norm"), layers.ReLU()]
    stack += [Swirl(lambda x: keras.ops.sin(x)), layers.Dropout(0.3, seed=1), layers.Flatten()]
    model = keras.Sequential([keras.Input((8, 8, 3)), *stack, layers.Dense(4, "softmax")])
    model.compile("adam", LOSS, metrics=["accuracy"])
    return model


def state(model):
    variables = [*model.variables, *model.optimizer.variables, *model.metrics_variables]
    return [v.numpy().copy() for v in variables]


@pytest.fixture
def routes(monkeypatch):
    """For each turn, the route that the model's last norm took."""

    def watch(model):
        norm = [x for x in model.layers if isinstance(x, layers.BatchNormalization)][-1]
        seen, timer = [], pairing.timer

        def noting(step):
            def run():
                seconds, choice = timer(step)(), choices.last(norm)
                seen.append(choice.route.name if choice else "stock")
                return seconds

            return run

        monkeypatch.setattr(pairing, "timer", noting)
        return seen

    return watch


def test_it_times_both_sides_and_leaves_a_stock_model(routes):
    model, twin = network(), network()
    twin.set_weights(model.get_weights())
    seen, result = routes(model), benchmark(model, X, Y, rounds=1)
    assert seen == ["stock", "native", "native", "stock"]
    assert result.speedup == pytest.approx(result.stock_ms / result.fused_ms)
    rows = {(row["type"], row["route"]): row["share"] for row in result._shares["rows"]}
    ours = {("Conv2D", "native"), ("BatchNormalization", "native"), ("Swirl", "stock")}
    assert rows.keys() >= {*ours, ("optimizer", optimizer_route("native"))}
    assert sum(rows.values()) == pytest.approx(1)
    assert 0 < result._shares["left_to_stock"] < 1
    assert f"Speed-up: {result.speedup:.2f}x" in str(result) and "Left to stock" in str(result)

    assert {row.route for row in report(model).layers} == {"stock"}
    assert not optimizers.is_fused(model.optimizer) and not model.optimizer.built
    assert_close(model.train_on_batch(X, Y), twin.train_on_batch(X, Y), 0)
    assert_close(state(model), state(twin), 0)


@pytest.mark.filterwarnings("ignore:mixed_float16 works on a CPU")
def test_a_model_in_mid_training_keeps_all_that_we_gave_it(routes):
    model = residual_network(fused=True)
    model.compile(FusedOptimizer("adam"), LOSS)
    model.fit(X, Y, callbacks=[FastNormCallback("mixed_float16")], verbose=0)
    before, kept = state(model), (model.optimizer, model.train_function, str(report(model)))
    seen = routes(model)
    benchmark(model, X, Y, rounds=1)
    assert seen == ["stock", "native", "native", "stock"]
    assert (model.optimizer, model.train_function, str(report(model))) == kept
    assert_close(state(model), before, 0)


def test_prediction_needs_no_compile_and_builds_the_model():
    model = keras.Sequential([layers.Conv2D(16, 3), layers.BatchNormalization()])
    result = benchmark(model, X, work="predict", rounds=1)
    assert ", predict, batch 8" in str(result)
    assert ("Conv2D", "native") in {(r["type"], r["route"]) for r in result._shares["rows"]}


@pytest.mark.skipif(BACKEND == "jax", reason="its train_step has another signature")
@pytest.mark.parametrize("traced", [False, *[True] * (BACKEND == "tensorflow")])
def test_a_custom_step_with_its_own_optimizers(traced):
    model = Gan()
    if traced:
        import tensorflow as tf

        model.train_step = tf.function(model.train_step)
    before = model.get_weights()
    rows = benchmark(model, X, rounds=1)._shares["rows"]
    assert {(r["type"], r["route"]) for r in rows} >= {
        ("Conv2D", "native"),
        ("optimizer", "native"),
    }
    assert_close(model.get_weights(), before, 0)
    assert not any(x.built or optimizers.is_fused(x) for x in (model.critic_rule, *model.rules))
    assert not traced or model.train_step.experimental_get_tracing_count() == 0


def test_an_interruption_leaves_the_model_as_it_was(monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(pairing, "alternate", interrupted)
    model = keras.Sequential([keras.Input((8, 8, 3)), layers.BatchNormalization()])
    model.compile("sgd", "mse")
    before = model.get_weights()
    with pytest.raises(KeyboardInterrupt):
        benchmark(model, X, X + 1)
    assert_close(model.get_weights(), before, 0)
    assert [row.route for row in norm_rows(model)] == ["stock"]


@pytest.mark.skipif(BACKEND != "tensorflow", reason="concerns TensorFlow alone")
def test_it_says_when_the_profile_names_no_layer():
    model = keras.Sequential([keras.Input((8, 8, 3)), layers.BatchNormalization()])
    model.compile("sgd", "mse", run_eagerly=True)
    assert "No times by type of layer: the profiler" in str(benchmark(model, X, X, rounds=1))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"model": layers.Dense(2)}, TypeError, "Keras 3 model"),
        ({"model": keras.Sequential([layers.Dense(2)])}, ValueError, "compiled"),
        ({"work": "fit"}, ValueError, "`work`"),
        ({"rounds": 0}, ValueError, "`rounds`"),
        ({"x": iter([X])}, TypeError, "what `fit` takes"),
        ({"x": (batch for batch in [(X, Y)])}, ValueError, "no `y`"),
        ({"y": None}, ValueError, "pass `y`"),
        ({"batch_size": 0}, ValueError, "`batch_size`"),
        ({"y": np.zeros(3)}, ValueError, r"\[8, 3\] samples"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        benchmark(**{"model": network(), "x": X, "y": Y, **arguments})
