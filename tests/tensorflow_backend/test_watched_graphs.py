"""Tapes, control flow and savers see in a converted trace what they see in a stock one."""

import keras
import pytest
import tensorflow as tf
from keras import layers
from models import Norm, residual, subclassed, twins
from support import LOSS, assert_close, images, norm_rows, normal, randomize, residual_network
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2
from tf_support import count_ops, give_exact_moments, native

from keras_fastnorm import FastNormCallback, convert, to_stock

X = normal((3, 8, 8, 3))
ANY_BATCH = [tf.TensorSpec((None, *X.shape[1:]))]


class Parts(layers.Layer):
    """For a function that calls them itself, as a subclassed `call` does."""

    def __init__(self):
        super().__init__()
        self.norm, self.add, self.act = Norm(), layers.Add(), layers.Activation("silu")
        self.norm.build(X.shape)

    def call(self, x, other):
        return self.act(self.add([self.norm(x, training=True), other]))


def compare(function, *, signature=ANY_BATCH, inputs=(X,)):
    """Traces `function(parts, ...)` on both sides, and gives the converted one's report."""
    parts, stock = twins(Parts)
    results = [
        tf.function(lambda *xs, p=p: function(p, *xs), signature)(*inputs)
        for p in (convert(parts), stock)
    ]
    assert_close(*results)
    return norm_rows(parts)[0]


def weighted(y):
    return tf.reduce_sum(y * normal(X.shape[1:], 9))


@pytest.mark.parametrize("unrecorded", ["norm", "add", "act"])
def test_what_a_tape_did_not_record_has_no_gradient(unrecorded):
    def function(parts, x):
        steps = {
            "norm": lambda y: parts.norm(y, training=True),
            "add": lambda y: parts.add([y, other]),
            "act": parts.act,
        }
        y, other = x, tf.sin(x)
        with tf.GradientTape() as tape:
            tape.watch([x, other])
            for name, step in steps.items():
                if name == unrecorded:
                    with tape.stop_recording():
                        y = step(y)
                else:
                    y = step(y)
            loss = weighted(y)
        sources = [x, other, parts.norm.gamma.value]
        return y, tape.gradient(loss, sources, unconnected_gradients="zero")

    assert compare(function).route == "native"


@pytest.mark.parametrize("in_loss", [False, True])
def test_gradients_of_the_outputs_on_the_way(in_loss):
    def function(parts, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            normalized = parts.norm(x, training=True)
            total = parts.add([normalized, tf.sin(x)])
            loss = weighted(parts.act(total))
            loss += weighted(normalized * total) if in_loss else 0.0
        return tape.gradient(loss, [normalized, total, x, *parts.trainable_weights])

    assert compare(function).route == "native"


@pytest.mark.parametrize("batches", [(1, 3), (3, 1)])
def test_an_add_in_a_subclassed_call_that_turns_out_to_broadcast(batches):
    def function(parts, x, other):
        with tf.GradientTape() as tape:
            tape.watch([x, other])
            loss = weighted(parts(x, other))
        return tape.gradient(loss, [x, other, *parts.trainable_weights])

    inputs = [normal((size, *X.shape[1:]), size) for size in batches]
    assert compare(function, signature=ANY_BATCH * 2, inputs=inputs).fused_with == ("add", "silu")


def live_ops(function):
    """What is left of a trace once its unused outputs are pruned."""
    names = [output.op.name for output in function.outputs]
    return count_ops(
        tf.compat.v1.graph_util.extract_sub_graph(function.graph.as_graph_def(), names)
    )


def training_trace(model):
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.square(model(x, training=True)))
        return tape.gradient(loss, model.trainable_weights)

    return tf.function(step, ANY_BATCH).get_concrete_function()


def test_a_subclassed_call_runs_one_backward_pass_for_each_norm():
    assert live_ops(training_trace(convert(subclassed())))["FastNorm:batch_norm_backward"] == 3


def test_fused_layers_get_the_plan_that_converted_ones_do(native_for_any_shape):
    fused = convert(residual_network(fused=True))
    ours, converted = (live_ops(training_trace(m)) for m in (fused, convert(to_stock(fused))))
    assert {op: ours[op] for op in native(ours)} == {op: converted[op] for op in native(converted)}
    # Of five norms, the two whose only use is a convolution are never applied by themselves.
    assert ours["FastNorm:batch_norm"] == 3


def in_cond(body, x):
    return tf.cond(tf.shape(x)[0] > 1, lambda: body(x), lambda: x)


def in_case(body, x):
    return tf.switch_case(tf.minimum(tf.shape(x)[0], 1), [lambda: x, lambda: body(x)])


def in_loop(body, x):
    return tf.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, body(y)), (0, x))[1]


def in_function(body, x):
    return tf.function(body)(x)


def as_a_graph():
    x = keras.Input(X.shape[1:])
    return keras.Model(x, layers.ReLU()(layers.Add()([Norm()(x), x])))


@pytest.mark.parametrize("flow", [in_cond, in_case, in_loop, in_function])
@pytest.mark.parametrize("make", [as_a_graph, Parts])
@pytest.mark.parametrize("batch", [None, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.crossed
def test_a_gradient_penalty_through_control_flow(flow, make, batch):
    def penalty(model):
        body = lambda y: model(y, y) if make is Parts else model(y, training=True)  # noqa: E731

        @tf.function(input_signature=[tf.TensorSpec((batch, *X.shape[1:]))])
        def run(x):
            with tf.GradientTape() as outer:
                outer.watch(x)
                with tf.GradientTape() as inner:
                    inner.watch(x)
                    loss = weighted(flow(body, x))
                slope = tf.reduce_sum(tf.square(inner.gradient(loss, x)))
            return outer.gradient(
                slope, [x, *model.trainable_weights], unconnected_gradients="zero"
            )

        return run(X)

    model, stock = twins(make)
    give_exact_moments(*(x for x in stock._flatten_layers() if isinstance(x, Norm)))
    assert_close(penalty(convert(model)), penalty(stock))
    assert norm_rows(model)[0].route == "native"


def test_a_momentum_in_a_tf_variable(route):
    model, stock = twins(residual)
    momentum = tf.Variable(0.5, trainable=False)
    steps = []
    for each in (convert(model), stock):
        each.get_layer("stem").momentum = momentum
        steps.append(tf.function(lambda m=each: m(X, training=True)))
    for value in (0.5, 0.125):
        momentum.assign(value)
        assert_close(*(step() for step in steps))
        assert_close(model.get_weights(), stock.get_weights())
    assert norm_rows(model)[0].route == route


class Exporter(keras.callbacks.Callback):
    def __init__(self, folder):
        super().__init__()
        self.folder = str(folder)

    def on_epoch_end(self, epoch, logs=None):
        serve = tf.function(lambda x: self.model(x, training=False), ANY_BATCH)
        signature, module = serve.get_concrete_function(), tf.Module()
        module.state = [variable.value for variable in self.model.variables]
        tf.saved_model.save(module, self.folder, signatures=signature)
        self.frozen = convert_variables_to_constants_v2(signature).graph.as_graph_def()


@pytest.mark.parametrize("fused", [False, True])
def test_a_signature_saved_or_frozen_inside_a_callback(fused, tmp_path):
    model, exporter = residual_network(fused), Exporter(tmp_path)
    model.compile("sgd", LOSS)
    model.fit(*images(4), callbacks=[FastNormCallback("float32"), exporter], verbose=0)
    assert b"FastNorm" not in (tmp_path / "saved_model.pb").read_bytes()
    assert not native(count_ops(exporter.frozen))


def test_a_trace_that_holds_our_ops_is_never_saved(tmp_path):
    model, module = convert(randomize(residual())), tf.Module()
    module.state = [variable.value for variable in model.variables]
    step = tf.function(lambda x: model(x, training=True), ANY_BATCH).get_concrete_function()
    with pytest.raises(ValueError, match="KERAS_FASTNORM_ROUTE=portable"):
        tf.saved_model.save(module, str(tmp_path), signatures=step)
