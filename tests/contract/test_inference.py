"""With no gradient to come, a norm runs inside the convolution before it, on the live weights."""

from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
from keras import layers
from models import Norm, twins
from support import (
    BACKEND,
    LOSS,
    assert_close,
    forward_backward,
    images,
    norm_rows,
    normal,
    randomize,
)

from keras_fastnorm import FastNormCallback, FusedBatchNormalization, convert

pytestmark = pytest.mark.usefixtures("native_for_any_shape")
X, LABELS = images(8)


def backbone():
    inputs = keras.Input((8, 8, 3))
    x = layers.Conv2D(4, 3, bias_initializer="ones")(layers.ZeroPadding2D()(inputs))
    x = layers.ReLU()(Norm(name="first", center=False)(x))
    y = layers.DepthwiseConv2D(3, padding="same", bias_initializer="ones")(x)
    y = layers.Activation("silu")(Norm(name="second", scale=False)(y))
    y = Norm(name="third")(layers.Conv2DTranspose(4, 1)(y))
    y = layers.SeparableConv2D(4, 3, 2)(layers.ReLU()(layers.Add()([y, x])))
    y = FusedBatchNormalization(activation="relu6", name="fourth")(y)
    return keras.Model(inputs, layers.GlobalAveragePooling2D()(y))


def classifier():
    return keras.Sequential([keras.Input((8, 8, 3)), backbone(), layers.Dense(4)])


def assert_inside(model, inside=True):
    assert {("convolution" in row.fused_with, row.route) for row in norm_rows(model)} == {
        (inside, "native")
    }


CALLS = {
    "predict": lambda model: model.predict(X, batch_size=3, verbose=0),
    "predict_on_batch": lambda model: model.predict_on_batch(X[:1]),
    "evaluate": lambda model: model.evaluate(X, LABELS, verbose=0),
    "validation": lambda model: model.fit(
        X, LABELS, validation_data=(X, LABELS), shuffle=False, verbose=0
    ).history["val_loss"],
}
if BACKEND != "torch":  # there an eager call is recorded for a backward pass
    CALLS["eager"] = lambda model: model(X)


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_each_way_to_predict(call):
    model, stock = twins(classifier)
    for each in (convert(model), stock):
        each.compile("sgd", LOSS)
    assert_close(call(model), call(stock))
    assert_inside(model)


def test_a_frozen_backbone_under_a_head_that_trains():
    model, stock = twins(classifier)
    for each, callbacks in ((model, [FastNormCallback(None)]), (stock, [])):
        each.layers[0].trainable = False
        each.compile("sgd", LOSS)
        each.fit(X, LABELS, batch_size=4, shuffle=False, verbose=0, callbacks=callbacks)
    assert_close(model.weights, stock.weights)
    assert_inside(model)


def test_a_gradient_after_a_prediction():
    model, stock = twins(classifier)
    convert(model).trainable = stock.trainable = False
    for _ in range(2):
        assert_close(model(X), stock(X))
        assert_inside(model)
        assert_close(
            *(forward_backward(m, [X], traced=True, training=True) for m in (model, stock))
        )
        assert_inside(model, False)


@pytest.mark.skipif(BACKEND != "jax", reason="only there can a gradient come as a surprise")
def test_a_gradient_from_outside_a_trace():
    import jax

    def gradients(model):
        values = [
            [v.value for v in vs]
            for vs in (model.trainable_variables, model.non_trainable_variables)
        ]
        call = jax.jit(lambda *xs: model.stateless_call(*xs)[0])
        return jax.jit(jax.grad(lambda *xs: jax.numpy.sin(call(*xs)).sum(), (0, 1, 2)))(*values, X)

    model, stock = twins(classifier)
    assert_close(gradients(convert(model)), gradients(stock), 2e-5)
    assert_inside(model)


def test_no_answer_is_stale(tmp_path):
    model, stock = twins(classifier)
    path = tmp_path / "first.weights.h5"
    stock.save_weights(path)
    for each in (convert(model), stock):
        each.compile(keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5), LOSS)

    def in_a_thread(each):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(randomize, each, 7).result()

    changes = [
        lambda each: each.weights[0].assign(each.weights[0] * 2),
        lambda each: [each.train_on_batch(X, LABELS) for _ in range(2)],
        lambda each: each.optimizer.finalize_variable_values(each.trainable_weights),
        lambda each: each.set_weights([w * 0.9 for w in each.get_weights()]),
        lambda each: each.load_weights(path),
        in_a_thread,
    ]
    before = model.predict_on_batch(X)
    for change in changes:
        change(model), change(stock)
        now = model.predict_on_batch(X)
        assert_close(now, stock.predict_on_batch(X), 2e-5)
        assert np.abs(now - before).max() > 1e-3
        before = now


def test_predictions_from_several_threads():
    model, stock = twins(classifier)
    batches = [normal((1 + seed % 2, 8, 8, 3), seed) for seed in range(16)]

    # On JAX, Keras hands the weights' buffers over to each `predict`, so threads can't share it.
    call = convert(model) if BACKEND == "jax" else convert(model).predict_on_batch
    call(batches[0])
    with ThreadPoolExecutor(4) as threads:
        assert_close(list(threads.map(call, batches)), [stock.predict_on_batch(x) for x in batches])


@pytest.mark.parametrize("adds", [False, True])
def test_a_second_frozen_norm_does_not_replace_the_first(adds, native_for_any_shape):
    x = keras.Input((4, 4, 3))
    y = layers.BatchNormalization()(layers.Conv2D(3, 1)(x))
    model = randomize(keras.Model(x, layers.BatchNormalization()(y + x if adds else y)))
    expected = model.predict_on_batch(batch := normal((2, 4, 4, 3)))
    assert_close(convert(model).predict_on_batch(batch), expected)
    assert {row.route for row in norm_rows(model)} == {"native"}
