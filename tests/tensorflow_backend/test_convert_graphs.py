"""What a converted model emits, traced and eagerly."""

import collections

import keras
import pytest
import tensorflow as tf
from keras import layers
from models import KINDS, Norm, residual, subclassed, twins
from support import (
    LOSS,
    assert_close,
    forward_backward,
    images,
    in_half,
    norm_rows,
    normal,
    residual_network,
)
from tensorflow.python.framework import op_callbacks
from tf_support import count_ops, two_replicas

from keras_fastnorm import FastNormCallback, convert

X = normal((3, 8, 8, 3))


def traced_pass(model, *inputs, **options):
    @tf.function(input_signature=[[tf.TensorSpec((None, *x.shape[1:])) for x in inputs]], **options)
    def step(xs):
        with tf.GradientTape() as tape:
            tape.watch(xs)
            outputs = model(xs if len(xs) > 1 else xs[0], training=True)
            # Weighted, since a plain sum of a norm's outputs hardly depends on its input.
            flat = tf.nest.flatten(outputs)
            loss = sum(tf.reduce_sum(y * tf.cast(normal(y.shape[1:], 9), y.dtype)) for y in flat)
        return outputs, tape.gradient(loss, [xs, model.trainable_weights])

    return step(list(inputs)), model.get_weights()


@pytest.mark.parametrize("make", KINDS)
@pytest.mark.crossed
def test_traced_with_an_unknown_batch_size(route, make):
    model, stock = twins(make, exact=True)
    assert_close(traced_pass(convert(model), X), traced_pass(stock, X))
    assert {row.route for row in norm_rows(model)} == {route}


def test_layers_in_a_subclassed_call_merge_when_traced():
    model = convert(subclassed())
    function = tf.function(lambda x: model(x, training=True)).get_concrete_function(X)
    rows = {row.layer: row for row in norm_rows(model)}
    assert rows["first"].fused_with == ("relu",)
    assert rows["block"].fused_with == ("add", "hard_silu")
    assert rows["last"].fused_with == ("add", "relu")
    graph = function.graph.as_graph_def()
    live = tf.compat.v1.graph_util.extract_sub_graph(graph, [function.outputs[0].op.name])
    assert count_ops(live)["FastNorm:batch_norm"] == count_ops(live)["FastNormMove"] == 3


@pytest.mark.parametrize("make", [residual, subclassed])
def test_eager_mode_does_no_norm_twice(make):
    model, ran = convert(make()), collections.Counter()

    def count(op_type, inputs, attrs, *args, **kwargs):
        ran[attrs[attrs.index("kernel") + 1] if op_type == "FastNormCall" else op_type] += 1

    op_callbacks.add_op_callback(count)
    try:
        forward_backward(model, [X], training=True)
    finally:
        op_callbacks.remove_op_callback(count)
    assert ran["FastNormMove"] == ran["batch_norm"] == ran["batch_norm_backward"] == 3
    assert ran["Relu"] == ran["Relu6"] == 0


@pytest.mark.parametrize("batches", [(1, 3), (3, 1)])
def test_an_add_that_turns_out_to_broadcast(route, batches):
    def make():
        a, b = keras.Input((4, 2)), keras.Input((4, 2))
        return keras.Model([a, b], layers.ReLU()(layers.Add()([Norm()(a), b])))

    model, stock = twins(make)
    inputs = [normal((size, 4, 2), size) for size in batches]
    assert_close(traced_pass(convert(model), *inputs), traced_pass(stock, *inputs))


def test_under_xla():
    model, stock = twins(residual)
    convert(model).compile("sgd", "mse", jit_compile=True)
    for row in norm_rows(model):
        assert row.route == "portable"
        assert "persistent mode has no effect" in row.reason
    assert_close(traced_pass(model, X, jit_compile=True), traced_pass(stock, X))


def test_gradients_of_an_inner_output_as_in_grad_cam():
    def gradient(model):
        probe = keras.Model(model.input, [model.get_layer("last").output, model.output])

        @tf.function
        def run(x):
            with tf.GradientTape() as tape:
                inner, output = probe(x)
            return tape.gradient(output, inner)

        return run(X)

    model, stock = twins(residual)
    assert_close(gradient(convert(model)), gradient(stock))


def test_rematerialized_layers(route):
    def make():
        with keras.RematScope("full"):
            return residual()

    model, stock = twins(make)
    assert_close(*(forward_backward(m, [X], training=True) for m in (convert(model), stock)))


@pytest.mark.filterwarnings("ignore:mixed_float16 works on a CPU")
@pytest.mark.slow
def test_float16_under_a_strategy():
    losses = []
    for callbacks in ([FastNormCallback("mixed_float16")], []):
        with two_replicas().scope():
            model = residual_network(fused=False)
            model.compile(keras.optimizers.SGD(0.01, 0.9), LOSS)
        options = {"batch_size": 8, "epochs": 12, "shuffle": False, "verbose": 0}
        losses.append(model.fit(*images(), callbacks=callbacks, **options).history["loss"])
        assert ("a1" in in_half(model)) == bool(callbacks)
    assert losses[0][-1] < losses[1][10] < losses[1][0]


@pytest.mark.parametrize(
    "route",
    ["native", *(pytest.param(r, marks=pytest.mark.slow) for r in ("framework", "portable"))],
    indirect=True,
)
def test_the_callback_under_a_strategy(route):
    results = []
    for callbacks in ([FastNormCallback()], []):
        with two_replicas().scope():
            model = residual_network(fused=False)
            model.compile(keras.optimizers.SGD(0.01, 0.9), LOSS)
        model.fit(*images(), batch_size=8, shuffle=False, verbose=0, callbacks=callbacks)
        results.append(model.get_weights())
        assert {row.route for row in norm_rows(model)} == {route if callbacks else "stock"}
    assert_close(*results)
