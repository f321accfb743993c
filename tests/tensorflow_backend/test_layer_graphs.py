"""The layer in TensorFlow's graphs, transformations and strategies."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import (
    LOSS,
    NormPair,
    assert_close,
    assert_no_less_accurate,
    exact_pass,
    forward_backward,
    hard_input,
    images,
    normal,
    residual_network,
    route_of,
)
from tensorflow.python.framework import config
from tf_support import give_exact_moments, native, per_replica, traced_ops, two_replicas

from keras_fastnorm import FusedBatchNormalization
from keras_fastnorm.backends.tensorflow import context as tf_context
from keras_fastnorm.graph import choices
from keras_fastnorm.patching import undo_log

SHAPE = (4, 3, 2, 5)
X, R = tf.constant(normal(SHAPE)), tf.constant(normal(SHAPE, 5))
UNKNOWN = tf.TensorSpec((None, None, None, 5))
BACKWARD_OP = {"native": "FastNorm:batch_norm_backward", "framework": "FusedBatchNormGradV3"}


def step_of(layer, call):
    def step(x, residual):
        with tf.GradientTape() as tape:
            tape.watch([x, residual])
            y = call(x, residual)
            loss = tf.reduce_sum(tf.sin(tf.cast(y, tf.float32)))
        return y, tape.gradient(loss, [x, residual, *layer.trainable_weights])

    return step


def both(pair, transform):
    """`transform(layer, call)` and the moving statistics after it, for fused and for stock."""
    sides = (pair.fused, pair.call_fused), (pair.stock, pair.call_stock)
    return [(transform(layer, call), layer.get_weights()) for layer, call in sides]


@pytest.mark.parametrize("axis", [-1, 1, 2])
def test_unknown_sizes(route, axis):
    pair = NormPair(SHAPE, "relu", axis=axis)
    spec = tf.TensorSpec([n if i == axis % 4 else None for i, n in enumerate(SHAPE)])

    def run(layer, call):
        return tf.function(step_of(layer, call), input_signature=[spec] * 2)(X, R)

    assert_close(*both(pair, run))
    assert route_of(pair.fused) == route


def test_empty_batch_of_unknown_size(route):
    pair = NormPair(SHAPE, "relu")
    before = pair.fused.get_weights()
    step = tf.function(step_of(pair.fused, pair.call_fused), input_signature=[UNKNOWN] * 2)
    _, gradients = step(X[:0], R[:0])
    assert_close(gradients[2:], [np.zeros(5)] * 2, 0)
    assert_close(pair.fused.get_weights(), before, 0)


def test_the_training_graph(route):
    pair = NormPair(SHAPE, "relu")
    forward = traced_ops(pair.call_fused, UNKNOWN, UNKNOWN)
    assert not {"Where", "Select", "SelectV2", "If", "StatelessIf", "Switch"} & set(forward)
    assert ("AssignVariableOp" in forward) == (route != "native")
    ops = traced_ops(step_of(pair.fused, pair.call_fused), UNKNOWN, UNKNOWN)
    assert [name for name, op in BACKWARD_OP.items() if op in ops] == [route] * (
        route != "portable"
    )


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_native_route_makes_no_float32_copy(policy):
    pair = NormPair(SHAPE, "relu", dtype=policy)
    spec = tf.TensorSpec(SHAPE, pair.fused.compute_dtype)

    def step(x, residual):
        return tf.gradients(pair.call_fused(x, residual), [x, residual], x)

    graph = tf.function(step).get_concrete_function(spec, spec).graph
    large = [t for op in graph.get_operations() for t in op.outputs if t.shape.rank == 4]
    assert {t.dtype for t in large} == {spec.dtype}
    assert route_of(pair.fused) == "native"


def test_residual_mismatch_seen_only_when_run(route):
    run = tf.function(NormPair(SHAPE).call_fused, input_signature=[UNKNOWN] * 2)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"4\D+3\D+2\D+5.*1\D+3\D+2\D+5"):
        run(X, R[:1])


def test_xla_gets_plain_ops_whatever_is_forced(route):
    pair = NormPair(SHAPE, "relu")
    assert_close(*both(pair, lambda *s: tf.function(step_of(*s), jit_compile=True)(X, R)))
    assert choices.last(pair.fused).route == ("portable", "compiled by XLA") or route == "portable"


def test_auto_clustering_gets_plain_ops():
    tf.config.optimizer.set_jit(True)
    try:
        assert not native(traced_ops(NormPair(SHAPE).call_fused, UNKNOWN))
    finally:
        tf.config.optimizer.set_jit(False)


@pytest.mark.parametrize("case", ["large mean", "outlier"])
def test_no_less_accurate_than_stock_under_xla(case):
    x = hard_input(case)
    pair = NormPair(x.shape, momentum=0)
    exact = exact_pass(pair.fused, x)
    fused, stock = (
        forward_backward(layer, [x], tf.function(call, jit_compile=True))
        for layer, call in ((pair.fused, pair.call_fused), (pair.stock, pair.call_stock))
    )
    assert_no_less_accurate(fused, stock, exact)


@pytest.mark.parametrize("options", [{"trainable": False}, {}], ids=str)
@pytest.mark.parametrize("training", [True, False])
def test_op_determinism(route, options, training):
    tf.config.experimental.enable_op_determinism()
    try:
        NormPair(SHAPE, "relu", **options).check(X, R, training=training)
    finally:
        config.disable_op_determinism()


def gradient_penalty(layer, call):
    with tf.GradientTape() as outer:
        outer.watch([X, R])
        _, gradients = step_of(layer, call)(X, R)
        penalty = tf.add_n([tf.reduce_sum(g**2) for g in gradients])
    return outer.gradient(penalty, [X, R, *layer.trainable_weights])


def jacobian(layer, call):
    with tf.GradientTape() as tape:
        tape.watch(X)
        y = call(X, R)[0, 0]
    return tape.jacobian(y, [X, *layer.trainable_weights])


def forward_mode(layer, call):
    primals = [X, R, *(w.value for w in layer.trainable_weights)]
    tangents = [tf.constant(normal(p.shape, 7 + i)) for i, p in enumerate(primals)]
    with tf.autodiff.ForwardAccumulator(primals, tangents) as accumulator:
        y = call(X, R)
    return accumulator.jvp(y)


def hessian_vector(layer, call):
    with tf.autodiff.ForwardAccumulator(X, R) as accumulator:
        _, gradients = step_of(layer, call)(X, R)
    return accumulator.jvp(gradients[0])


def recomputed(layer, call):
    return step_of(layer, tf.recompute_grad(call))(X, R)


def rematerialized(layer, call):
    return step_of(layer, keras.remat(call))(X, R)


def called_as_a_function(layer, call):
    return step_of(layer, tf.function(call))(X, R)


@pytest.mark.parametrize(
    "transform",
    [
        *(gradient_penalty, jacobian, forward_mode, hessian_vector),
        *(recomputed, rematerialized, called_as_a_function),
    ],
)
@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.crossed
def test_transformations(route, transform, traced):
    pair = NormPair(SHAPE, "relu")
    if transform is hessian_vector:
        give_exact_moments(pair.stock)
    run = (lambda *s: tf.function(lambda: transform(*s))()) if traced else transform
    assert_close(*both(pair, run))
    assert route_of(pair.fused) == route


@pytest.mark.parametrize("activation", [None, "relu6", "leaky_relu", "silu", "hard_silu"])
@pytest.mark.parametrize("trainable", [True, False])
def test_gradient_penalty(route, activation, trainable):
    assert_close(*both(NormPair(SHAPE, activation, trainable=trainable), gradient_penalty))


def test_gradient_of_the_moving_statistics():
    def run(layer, call):
        statistics = [layer.moving_mean.value, layer.moving_variance.value]
        with tf.GradientTape() as tape:
            tape.watch(statistics)
            y = call(X, training=False)
        return tape.gradient(y, statistics)

    assert_close(*both(NormPair(SHAPE, "relu"), run))


@pytest.mark.parametrize("training", [True, False])
def test_vectorized_map(route, training):
    def run(layer, call):
        step = step_of(layer, lambda x, r: call(x, r, training=training))
        return tf.vectorized_map(lambda x: step(x, R), tf.stack([X, X]))

    assert_close(*both(NormPair(SHAPE, "relu"), run))


def test_remat_scope(route):
    with keras.RematScope("activations"):
        pair = NormPair(SHAPE, "relu")
    pair.check(X, R)


def test_keras_own_steps_run_inference_on_the_fast_route():
    model = residual_network(fused=True)
    model.compile(loss=LOSS)
    for run in (model.predict_on_batch, lambda x: model.test_on_batch(x, images()[1])):
        undo_log.undo(model.get_layer("stem"))
        run(images()[0])
        assert route_of(model.get_layer("stem")) == "native"
    assert not native(traced_ops(model, tf.TensorSpec((None, 8, 8, 3))))


def on_replicas(cls, shards, **options):
    strategy = two_replicas()
    with strategy.scope():
        layer = cls(momentum=0.5, **options)
        layer.build(SHAPE)
    step = step_of(layer, lambda x, r: layer(x, training=True) + r)
    values = per_replica(strategy, shards)
    results = tf.function(lambda: strategy.run(step, (values, values)))()
    local = strategy.experimental_local_results
    return layer, local(results), [local(v.value) for v in layer.non_trainable_weights]


@pytest.mark.parametrize("synchronized", [False, True])
def test_replicas(route, synchronized):
    shards = [normal(SHAPE), normal(SHAPE, 1, mean=1)[:3]]
    layer, *fused = on_replicas(FusedBatchNormalization, shards, synchronized=synchronized)
    _, *stock = on_replicas(keras.layers.BatchNormalization, shards, synchronized=synchronized)
    assert_close(fused, stock)
    assert route_of(layer) == ("portable" if synchronized and route == "framework" else route)


def test_synchronizing_takes_one_all_reduce_each_way(route, monkeypatch):
    calls, reduce = [], tf_context.sum_over_replicas

    def counted(values):
        @tf.custom_gradient
        def mark(v):
            return v, lambda dv: calls.append("backward") or dv

        calls.append("forward")
        return mark(reduce(values))

    monkeypatch.setattr(tf_context, "sum_over_replicas", counted)
    x = normal(SHAPE, mean=1e4)
    _, _, (_, variances) = on_replicas(FusedBatchNormalization, [x[:1], x[1:]], synchronized=True)
    assert sorted(calls) == ["backward"] * 2 + ["forward"] * 2  # on each of two replicas
    assert_close(variances, [0.5 + 0.5 * np.float64(x).var((0, 1, 2))] * 2, 1e-3)


@pytest.mark.parametrize("synchronized", [False, True])
def test_one_replica_with_an_empty_shard(route, synchronized):
    x = normal(SHAPE)
    _, results, (means, _) = on_replicas(
        FusedBatchNormalization, [x, x[:0]], synchronized=synchronized
    )
    assert_close(results[1][1][2:], [np.zeros(5)] * 2, 0)
    moved = 0.5 * x.mean((0, 1, 2))
    assert_close(means, [moved, moved if synchronized else np.zeros(5)])
