"""Where half precision runs when it is asked for, and who never sees it."""

import concurrent.futures

import keras
import numpy as np
import pytest
from half_precision_support import HALVES, chain, dense, fit, narrowed
from keras import layers, ops
from support import (
    BACKEND,
    LOSS,
    assert_close,
    dtype_of,
    images,
    in_half,
    normal,
    printed,
    residual_network,
)

from keras_fastnorm import FastNormCallback, find_batch_size, report
from keras_fastnorm.graph import autocast

pytestmark = pytest.mark.filterwarnings("ignore:mixed_float16 works on a CPU")
Norm = layers.BatchNormalization


@HALVES
def test_a_table_with_incomes_learns_as_in_float32(policy):
    x = np.random.default_rng(0).uniform([18, 0], [80, 150_000], (64, 2)).astype("float32")
    y = x[:, 1:] / 75_000 - 1

    def losses(*callbacks):
        keras.utils.set_random_seed(0)
        first = dense("raw", 16), Norm(momentum=0.5), layers.ReLU()
        model = chain((2,), *first, dense("hidden", 16), dense("out", 1))
        return fit(model, x, y, *callbacks, epochs=8), in_half(model)

    (ours, names), (stock, _) = losses(FastNormCallback(policy)), losses()
    assert names == {"hidden"}
    assert stock[-1] < stock[0] / 2
    np.testing.assert_allclose(ours[-1], stock[-1], rtol=0.1)


def test_a_head_near_a_thousand_keeps_its_digits():
    bias = keras.initializers.Constant(1000)
    head = dense("out", 1, bias_initializer=bias), layers.Flatten()
    model, x = chain((3,), Norm(), dense("hidden"), *head), normal((16, 3))
    fit(model, x, 1000 + x[:, :1], FastNormCallback("mixed_bfloat16"))
    predicted = model.predict(x, verbose=0)
    assert in_half(model) == {"hidden"}
    assert_close(predicted - 1000, model(x) - 1000, 0.02)


STARTS = {
    "raw": (lambda: [], {"b"}),
    "no weights": (lambda: [layers.Rescaling(1e5), layers.Lambda(lambda x: x + 1)], {"b"}),
    "a norm": (lambda: [Norm()], {"a", "b"}),
    "a layer norm": (lambda: [layers.LayerNormalization()], {"a", "b"}),
}


@pytest.mark.parametrize("case", STARTS)
def test_it_starts_after_the_first_layer_with_weights(case):
    first, expected = STARTS[case]
    assert narrowed(chain((3,), *first(), dense("a"), dense("b"), dense("out"))) == expected


ENDS = {
    "weightless layers": lambda x: layers.Reshape((2, 2))(layers.Dropout(0.1)(layers.ReLU()(x))),
    "a norm": lambda x: Norm()(x),
    "ops": lambda x: ops.reshape(x, (-1, 2, 2)) + 1,
    "a nested model": lambda x: keras.Sequential([layers.Flatten()])(x),
    "a user's code": lambda x: layers.Lambda(ops.exp)(x),
}


@pytest.mark.parametrize("case", ENDS)
def test_it_ends_before_the_last_product(case):
    x = keras.Input((3,))
    model = keras.Model(x, ENDS[case](dense("last")(dense("hidden")(Norm()(x)))))
    assert narrowed(model) == {"hidden"}


class WideAndDeep(keras.Model):
    def __init__(self):
        super().__init__()
        self.norm, self.deep, self.wide = Norm(), dense("deep"), dense("wide")
        self.join, self.mixed, self.out = layers.Concatenate(), dense("mixed"), dense("out", 1)

    def call(self, x):
        both = self.join([self.deep(self.norm(x)), self.wide(x)])
        return self.out(self.mixed(both)) * 2


def test_raw_tensors_are_followed_through_a_subclassed_call():
    model = WideAndDeep()
    fit(model, normal((16, 3)), normal((16, 1)), FastNormCallback("mixed_bfloat16"))
    assert in_half(model) == {"deep", "mixed"}


@pytest.mark.slow_on("jax", "torch")
def test_resnet50_has_only_its_ends_in_float32():
    model = keras.applications.ResNet50(weights=None, input_shape=(32, 32, 3), classes=2)
    wide = {layer.name for layer in model.layers if layer.weights} - narrowed(model)
    assert wide == {"conv1_conv", "conv1_bn", "predictions"}


@pytest.mark.parametrize("how", ["argument", "policy object", "setter"])
def test_a_dtype_that_the_user_gave_wins(how):
    options = {"argument": {"dtype": "float32"}, "setter": {}}
    pinned = dense("pinned", **options.get(how, {"dtype": keras.DTypePolicy("float32")}))
    if how == "setter":
        pinned.dtype_policy = "float32"
    assert narrowed(chain((3,), Norm(), dense("a"), pinned, dense("b"), dense("out"))) == {"a", "b"}


def test_a_loaded_models_dtypes_are_not_taken_for_the_users(tmp_path):
    chain((3,), Norm(), dense("a"), dense("b"), dense("out")).save(tmp_path / "m.keras")
    assert narrowed(keras.saving.load_model(tmp_path / "m.keras")) == {"a", "b"}


class Tokenizer(layers.Layer):
    def __init__(self):
        super().__init__(dtype="int32")

    def call(self, x):
        return x % 7


@pytest.mark.parametrize("precision", ["auto", "mixed_float16"])
def test_a_tokenizer_does_not_count_as_a_precision_in_use(precision, old_tensor_cores):
    stack = Tokenizer(), layers.Embedding(7, 4), dense("hidden"), layers.Flatten(), dense("out", 1)
    model, words = chain((2,), *stack, dtype="int32"), np.arange(32).reshape(16, 2)
    fit(model, words, normal((16, 1)), FastNormCallback(precision))
    assert in_half(model) == {"hidden"}


def test_a_model_with_nothing_to_narrow_says_so():
    model, x = chain((3,), dense("first"), dense("out", 1)), normal((32, 3))
    with pytest.warns(UserWarning, match="no convolution or dense layer between"):
        fit(model, x, x[:, :1], FastNormCallback("mixed_bfloat16"))
    assert not in_half(model)
    assert "no convolution or dense layer between" in printed(report(model))


@HALVES
@pytest.mark.filterwarnings("error:.*goes on in its own precision")
def test_a_model_that_was_built_in_the_policy_is_left_as_it_is(policy):
    keras.config.set_dtype_policy(policy)
    model, x = chain((3,), dense("first"), dense("out", 1, dtype="float32")), normal((32, 3))
    fit(model, x, x[:, :1], FastNormCallback(policy))
    assert in_half(model) == {"first"}
    assert not any(note.startswith("precision") for note in report(model).notes)


def test_under_auto_only_training_is_in_half_precision(old_tensor_cores):
    model, (x, y) = residual_network(False), images()
    fit(model, x, y, FastNormCallback("auto"), loss=LOSS)
    assert in_half(model)
    assert_close(model.predict(x, verbose=0), model(x))
    assert_close(model.evaluate(x, y, verbose=0), LOSS(y, model(x)))


def test_an_error_of_the_users_own_is_raised_and_costs_no_precision():
    model = residual_network(False)
    fit(model, *images(), FastNormCallback("mixed_bfloat16"), loss=LOSS)
    model.make_train_function(force=True)
    with pytest.raises(ValueError, match="shape"):
        model.train_on_batch(normal((4, 8, 8, 2)), np.zeros(4))
    model.train_on_batch(*images())
    assert in_half(model)


@HALVES
def test_other_uses_of_the_layers_keep_the_users_precision(policy):
    model, stock, (x, y) = residual_network(False), residual_network(False), images()
    fit(model, x, y, FastNormCallback(policy), loss=LOSS)
    assert in_half(model)
    stock.set_weights(model.get_weights())
    features = [keras.Model(m.input, m.get_layer("b1").output) for m in (model, stock)]
    assert_close(*(m.predict(x, verbose=0) for m in features))
    assert_close(model.call(ops.convert_to_tensor(x)), stock(x))
    assert_close(model.get_layer("stem_conv")(x), stock.get_layer("stem_conv")(x))
    assert {layer.compute_dtype for layer in model.layers} == {"float32"}


class WithPositions(keras.Model):
    """Gives a tensor both to a layer and to its own arithmetic."""

    def __init__(self):
        super().__init__()
        self.embed, self.project = layers.Embedding(4, 4), dense("project")
        self.hidden, self.out = dense("hidden"), dense("out", 1)
        self.seen = set()

    def call(self, words):
        x = self.project(self.embed(words))
        self.seen.add(dtype_of(x))
        positions = ops.cast(ops.arange(1000, 1008), x.dtype)[:, None]
        return self.out(self.hidden(x)) + (0 * x[..., :1] + positions - 1000)


@HALVES
def test_a_users_code_sees_the_users_dtypes(policy):
    model, words = WithPositions(), np.arange(128).reshape(16, 8) % 4
    targets = np.tile(np.arange(8.0, dtype="float32")[:, None], (16, 1, 1))
    losses = fit(model, words, targets, FastNormCallback(policy), epochs=2)
    assert (model.seen, in_half(model)) == ({"float32"}, {"hidden"})
    assert losses[-1] < 0.01


@pytest.mark.skipif(BACKEND == "jax", reason="there `fit` empties the variables, in stock too")
def test_another_thread_sees_the_users_dtypes_during_a_step():
    x, results = normal((16, 3)), []
    inner = chain((3,), Norm(trainable=False), dense("hidden"), dense("out", 1))
    stock = keras.models.clone_model(inner)
    stock.set_weights(inner.get_weights())

    def loss(y, predicted):
        if autocast.current():
            with concurrent.futures.ThreadPoolExecutor(1) as thread:
                results.append(thread.submit(inner, x).result())
        return ops.square(y - predicted)

    fit(inner, x, x[:, :1], FastNormCallback("mixed_bfloat16"), loss=loss)
    assert_close(results[0], stock(x))
    assert report(inner).notes[0].startswith("precision: mixed_bfloat16")


def test_the_optimizer_stays_the_users():
    model, optimizer = residual_network(False), keras.optimizers.SGD(momentum=0.9, clipnorm=2.0)
    fit(model, *images(), FastNormCallback("mixed_float16"), loss=LOSS, optimizer=optimizer)
    assert in_half(model) and model.optimizer is optimizer
    copy = type(model.optimizer).from_config(model.optimizer.get_config())
    assert (type(copy), copy.clipnorm) == (type(optimizer), 2.0)


def test_a_model_with_no_input_gets_its_precision():
    model, x = keras.Sequential([Norm(), dense("hidden"), dense("out", 1)]), normal((64, 3))
    losses = fit(model, x, x[:, :1], FastNormCallback("mixed_float16"), epochs=6)
    assert in_half(model) == {"hidden"}
    assert losses[-1] < losses[0]


def test_it_needs_no_kernel_of_ours():
    model = residual_network(False)
    fit(model, *images(), FastNormCallback("mixed_bfloat16", convert=False), loss=LOSS)
    assert "b2" in in_half(model)
    assert not {row.route for row in report(model).layers} & {"native", "framework"}


def test_find_batch_size_afterwards_changes_nothing():
    model, (x, y) = residual_network(False), images()
    fit(model, x, y, FastNormCallback("mixed_float16"), loss=LOSS)
    state = [*model.optimizer.variables, *model.weights]
    before = [variable.numpy() for variable in state]
    assert find_batch_size(model, x, y, max_batch_size=2) == 2
    assert_close(state, before, 0)
    assert in_half(model)


@pytest.mark.skipif(BACKEND == "torch", reason="it has one batch in each execution")
@HALVES
def test_several_steps_in_an_execution_take_every_batch_once(policy):
    model, x = chain((3,), Norm(), dense("hidden"), dense("out", 1)), normal((176, 3))
    fit(model, x, x[:, :1], FastNormCallback(policy), steps_per_execution=4, epochs=4)
    assert int(model.optimizer.iterations.numpy()) == 44
    predicted = model.predict(x[:64], batch_size=4, verbose=0)
    assert in_half(model) == {"hidden"}
    assert_close(predicted, model(x[:64]), 0.03)
