"""`Predictor` gives what `predict_on_batch` gives, at any size and from any number of threads."""

import gc
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
from keras import layers, ops
from support import BACKEND, LOSS, assert_close, images, normal, randomize, residual_network
from twins import padding

from keras_fastnorm import FastNormCallback, Predictor, report
from keras_fastnorm.tools.batch_size import memory


def note(predictor):
    return report(predictor).notes[0]


def any_size():
    x = inputs = keras.Input((None, None, 3))
    x = layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(16, 3, padding="same")(x)))
    y = layers.Conv2D(16, 1)(layers.DepthwiseConv2D(3, padding="same", activation="relu")(x))
    x = layers.GlobalAveragePooling2D()(layers.MaxPooling2D()(x + y))
    return randomize(keras.Model(inputs, layers.Dense(4)(layers.Dropout(0.5)(x))))


def check(model, *batches):
    """The first call with a batch's shapes makes the plan, and the second runs it."""
    predictor = Predictor(model)
    for batch in batches:
        expected = model.predict_on_batch(batch)
        for found in (predictor(batch), predictor(batch)):
            keras.tree.assert_same_structure(found, expected)
            pairs = zip(keras.tree.flatten(found), keras.tree.flatten(expected), strict=True)
            assert all(type(a) is np.ndarray and a.dtype == b.dtype for a, b in pairs)
            assert_close(found, expected, 2e-5)
    return predictor


def test_a_convolutional_network_is_one_native_call_at_any_size():
    x = normal((2, 9, 6, 3))
    predictor = check(any_size(), x, x[::-1], x[:1, :4], np.asfortranarray(x))
    assert note(predictor) == "Predictor: 1 native and 0 of the framework's calls"
    assert {row.route for row in report(predictor).layers if "conv" in row.layer} == {"native"}


@pytest.mark.parametrize("dtype", ["float64", "float16", "uint8"])
def test_another_dtype(dtype):
    check(any_size(), np.abs(normal((1, 4, 4, 3)) * 9).astype(dtype))


def test_lists_dicts_and_a_lambda_between_two_stretches():
    inputs = {"a": keras.Input((3,), name="a"), "b": keras.Input((1,), name="b")}
    x = layers.Lambda(lambda x: ops.cos(x) ** 2)(layers.Dense(4)(inputs["a"]))
    outputs = {"sum": layers.Dense(2)(x) + inputs["b"], "given": inputs["a"]}
    a, b = normal((5, 3)), normal((5, 1), 1)
    batches = {"b": b, "a": a}, {"a": ops.array(-a), "b": ops.array(b)}
    assert "lambda" in note(check(keras.Model(inputs, outputs), *batches))
    check(keras.Model(inputs, outputs), {"a": a, "b": b[:, 0]})
    check(keras.Model(list(inputs.values()), list(outputs.values())), [a, b], (b + a, b))


def test_a_text_model_follows_each_requests_own_mask():
    tokens = keras.Input((None,), dtype="int32")
    x = layers.Embedding(9, 8, mask_zero=True)(tokens)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 4)(x, x))
    x = layers.GRU(3)(layers.Dense(8, "gelu")(x)), layers.GlobalAveragePooling1D()(x)
    ids = np.arange(14).reshape(2, 7) % 8 + 1
    batches = ids * padding([7, 3], 7), ids * padding([2, 5], 7), ids[:1, :3]
    assert "of the framework's calls" in note(check(keras.Model(tokens, x), *batches))


@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_an_embedding_a_concatenation_and_a_softmax_need_no_framework(dtype):
    tokens = keras.Input((5,), dtype=dtype)
    x = layers.Embedding(9, 8)(tokens)
    x = layers.Concatenate()([layers.Dense(4)(x), x])
    model = keras.Model(tokens, layers.Dense(3, "softmax")(x))
    ids = (np.arange(10).reshape(2, 5) * 0.9).astype(dtype)
    assert "and 0 of the framework's calls" in note(check(model, ids, ids[::-1]))


@pytest.mark.parametrize("wrong", [-1, 9])
def test_an_id_out_of_range_gets_the_backends_own_answer(wrong):
    model = keras.Sequential([keras.Input((1,), dtype="int32"), layers.Embedding(9, 8)])
    predictor, ids = check(model, np.int32([[1]])), np.int32([[wrong]])
    try:
        expected = model.predict_on_batch(ids)
    except Exception:
        with pytest.raises(ValueError, match="Expected inputs"):
            predictor(ids)
    else:
        np.testing.assert_array_equal(predictor(ids), expected)


class Subclassed(keras.Model):
    def __init__(self, after):
        super().__init__()
        self.dense, self.after = layers.Dense(3), after
        self.scale = self.add_weight((3,))
        self(normal((1, 3)))

    def call(self, x):
        return self.after(ops.silu(self.dense(x)) * self.scale + ops.arange(3.0), x)


def added(y, x):
    return y + x


def branching(y, x):
    return ops.cond(ops.sum(x) > 0, lambda: y, lambda: -y)


def compared(y, x):
    return ops.where(x > 0, y, x)


def transposed(y, x):
    return y @ (x.T if BACKEND != "tensorflow" else ops.transpose(x))


@pytest.mark.parametrize(
    ("after", "has_plan"),
    [(added, True), (branching, False), (compared, False), (transposed, None)],
)
def test_a_subclassed_model_has_a_plan_only_if_we_see_all_that_it_does(after, has_plan):
    x = np.abs(normal((2, 3)))
    found = note(check(Subclassed(after), x, -x))
    assert has_plan is None or ("predict_on_batch" not in found) == has_plan


@pytest.mark.skipif(BACKEND == "jax", reason="it compiles no such shape")
def test_a_shape_that_depends_on_the_values():
    positive = layers.Lambda(lambda x: x[x[:, 0] > 0], output_shape=(2,))
    model = keras.Sequential([keras.Input((2,)), positive, layers.Dense(3)])
    x = np.float32([[1, 2], [3, 4], [-1, 0]])
    assert "depends on the values" in note(check(model, x, -x))


def test_a_models_own_predict_step_runs():
    class Doubling(keras.Sequential):
        def predict_step(self, *args):
            return super().predict_step(*args)

    model = Doubling([keras.Input((2,)), layers.Dense(3)])
    assert "its own `predict_step`" in note(check(model, normal((1, 2))))


@pytest.mark.parametrize("fused", [False, True])
def test_later_changes_and_later_calls_change_nothing(fused):
    model, (x, y) = residual_network(fused), images()
    model.compile("sgd", LOSS, metrics=["accuracy"], jit_compile=BACKEND == "jax")
    model.fit(x, y, verbose=0, callbacks=[FastNormCallback()])
    predictor, expected = Predictor(model), model.predict_on_batch(x)
    model.train_on_batch(x, y)
    model.get_layer("stem").epsilon = 9.0
    results = [predictor(x), predictor(x), predictor(-x)]
    del model
    gc.collect()
    assert_close([*results[:2], predictor(x)], [expected] * 3)


@pytest.mark.parametrize("shape", [(1, 8, 8, 4), (8, 8, 3), (1, 9, 8, 3)])
def test_wrong_input_names_both_shapes_and_the_next_call_works(shape):
    predictor = check(model := residual_network(False), x := normal((1, 8, 8, 3)))
    with pytest.raises(ValueError, match="Expected inputs") as caught:
        predictor(normal(shape))
    assert f"(None, 8, 8, 3). Received: {shape}" in str(caught.value)
    assert_close(predictor(x), model.predict_on_batch(x))


def test_it_takes_only_a_built_model():
    with pytest.raises(TypeError, match="Expected a Keras 3 model"):
        Predictor("model.keras")
    with pytest.raises(ValueError, match="Expected a built model"):
        Predictor(keras.Sequential([layers.Dense(1)]))


def resident_mb():
    gc.collect()
    return memory.resident_mb()


@pytest.mark.parametrize(
    ("calls", "sizes"), [(200, 4), pytest.param(10_000, 100, marks=pytest.mark.slow)]
)
def test_four_threads_with_mixed_sizes_in_flat_memory(calls, sizes):
    """With more sizes than it keeps plans for, it makes them again and again."""
    model = any_size()
    batches = [normal((1 + n % 2, 20 + n, 30, 3), n) for n in range(sizes)]
    expected, predictor = [ops.convert_to_numpy(model(x)) for x in batches], Predictor(model)

    def call(n):
        assert_close(predictor(batches[n]), expected[n], 2e-5)

    # In equal rounds, since the pool holds a future for each call of a round.
    first, *others = np.split(np.random.default_rng(0).integers(0, sizes, calls), 4)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(call, first))
        before = resident_mb()
        for order in others:
            list(pool.map(call, order))
    assert resident_mb() - before < 20
    assert note(predictor) == "Predictor: 1 native and 0 of the framework's calls"


def test_a_nested_model_that_takes_a_dict_and_a_layer_named_self_attention():
    class Block(layers.Layer):
        def __init__(self):
            super().__init__()
            self._self_attention = layers.Dense(2)

        def call(self, x):
            return self._self_attention(x)

    inner, outer = ({name: keras.Input((2,)) for name in "ba"} for _ in range(2))
    nested = keras.Model(inner, Block()(inner["b"]) + layers.Dense(2)(inner["a"]))
    batch = {"b": normal((3, 2)), "a": normal((3, 2), 1)}
    assert "1 native and 0" in note(check(keras.Model(outer, nested(outer)), batch))


def compared_in_large_batches(y, x):
    return y if x.shape[0] == 1 else compared(y, y)


def test_a_plan_outlives_a_call_of_keras_own_step():
    """On JAX that step gives the weights' buffers away."""
    x = normal((2, 3))
    assert "native" in note(check(Subclassed(compared_in_large_batches), x[:1], x, x[1:]))


def test_an_empty_batch():
    predictor = Predictor(any_size())
    assert [predictor(np.zeros((0, 4, 4, 3), "float32")).shape for _ in range(2)] == [(0, 4)] * 2
