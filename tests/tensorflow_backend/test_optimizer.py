"""What only TensorFlow has: sparse gradients, graphs, and the native kernels."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.optimizers import LossScaleOptimizer
from optimizer_table import EVERYTHING, OPTIONS, RULES, WITH_KERNEL, Twins, adam
from support import assert_close, normal
from tf_support import traced_ops

from keras_fastnorm import FusedOptimizer, optimizers
from keras_fastnorm.native import library
from keras_fastnorm.ops import update_rules


@pytest.mark.parametrize("seed", range(24))
def test_random_rules_shapes_and_options(seed):
    rng = np.random.default_rng(seed)
    make = list(WITH_KERNEL.values())[seed % len(WITH_KERNEL)]
    shapes = [tuple(rng.integers(0, 40, rng.integers(4))) for _ in range(rng.integers(1, 6))]
    names = [name for name in OPTIONS if "clip" not in name and rng.random() < 0.4]
    names.append(rng.choice(["clipnorm", "clipvalue", "global_clipnorm", "decay"]))
    options = {key: value for name in names for key, value in OPTIONS[name].items()}
    compiled = library.require()
    compiled.select_isa(rng.choice(compiled.supported_isas))
    try:
        Twins(lambda: make(**{"learning_rate": 0.01, **options}), shapes).run(7).check("native")
    finally:
        compiled.select_isa(compiled.supported_isas[0])


def sparse(gradients, step):
    values = tf.constant(normal((3, 131), step))
    return [
        *gradients[:-1],
        tf.IndexedSlices(values, tf.constant([4, 9, 4]), tf.constant([130, 131])),
    ]


@RULES
def test_sparse_gradients_with_repeated_indices(route, make):
    pair = Twins(lambda: make(0.01)).run(3, sparse)
    pair.check(route)
    if route == "native":  # these two touch only the rows that have a gradient
        is_left = "Keras updates 1 of" in optimizers.route_of(pair.fused).reason
        assert is_left == (update_rules.rule_of(pair.fused).kernel in ("sgd", "adagrad"))


@pytest.mark.parametrize("name", sorted(set(OPTIONS) - {"loss_scale_factor"}))  # stock fails there
def test_sparse_gradients_with_options(name):
    Twins(adam(epsilon=0.1, **OPTIONS[name])).run(4, sparse).check("native")


@pytest.mark.parametrize("options", ["decay", "clipnorm", "ema", "accumulation"])
def test_mixed_dtypes(route, options):
    dtypes = iter(["float32", "float64", "float16", "bfloat16"] * 2)

    def variable(value, name):
        dtype = next(dtypes)
        return keras.Variable(tf.cast(value, dtype), dtype=dtype, name=name)

    twins = Twins(adam(epsilon=0.01, **OPTIONS[options]), [(5,)] * 4, variable).run(4)
    twins.check(route)
    assert route == "portable" or "3 of the variables" in optimizers.route_of(twins.fused).reason


def test_gradients_that_keras_converts(route):
    def odd(gradients, step):
        return [1.0, np.ones(1), tf.cast(gradients[2], tf.float16), tf.ones(5), *gradients[4:]]

    Twins(adam()).run(2, odd).check(route)


def test_tf_variables(route):
    Twins(adam(weight_decay=0.1), variable=tf.Variable).run(3).check(route)


def test_an_earlier_read_is_unchanged(route):
    twins = Twins(adam(use_ema=True)).run(1)
    optimizer, variables = twins.sides[0]
    reads = [v.value.read_value() for v in variables + optimizer.variables]
    expected = [read.numpy().copy() for read in reads]
    twins.run(1).check(route)
    assert_close(reads, expected, 0)


def test_loss_scaling_with_sparse_gradients(route):
    Twins(lambda: LossScaleOptimizer(adam(epsilon=0.1)(), 4.0)).run(3, sparse).check(route)


@pytest.mark.parametrize("clipping", ["clipnorm", "clipvalue", "global_clipnorm"])
@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_non_finite_gradients_without_a_scaler(clipping, value):
    def spoil(gradients, step):
        return [*gradients[:2], gradients[2] + ([value] + [0] * 6), *gradients[3:]]

    twins = Twins(adam(**OPTIONS[clipping])).run(1, spoil)
    for ours, theirs in zip(*(variables for _, variables in twins.sides), strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), atol=1e-6)


def test_xla_takes_the_portable_route():
    twins = Twins(lambda: LossScaleOptimizer(adam(**EVERYTHING)(), 4.0))
    twins.run(7, traced=True, jit_compile=True).check("portable")


def step_ops(optimizer, count):
    variables = [keras.Variable(normal((3,), i)) for i in range(count)]
    optimizer.build(variables)
    ops = traced_ops(lambda g: optimizer.apply(g, variables), [tf.TensorSpec((3,))] * count)
    del ops["Placeholder"]
    return ops


@RULES
@pytest.mark.parametrize("scaler", [False, True])
def test_the_op_count_does_not_grow_with_the_variables(make, scaler):
    def fused():
        inner = make(**EVERYTHING)
        return FusedOptimizer(LossScaleOptimizer(inner) if scaler else inner)

    few, many = step_ops(fused(), 2), step_ops(fused(), 20)
    assert few == many
    assert many["FastNormUpdate"] == many["FastNormAverage"] == 1
    assert many["FastNormAllFinite"] == scaler


@RULES
def test_the_framework_routes_ops_per_variable(make, monkeypatch):
    """One where TensorFlow has a kernel with Keras' formula, and else no more than stock's."""
    monkeypatch.setenv("KERAS_FASTNORM_ROUTE", "framework")

    def launched(count, wrap=FusedOptimizer):
        optimizer = wrap(make())
        optimizer.weight_decay = None
        variables = [keras.Variable(normal((3,), i)) for i in range(count)]
        optimizer.build(variables)
        step = tf.function(lambda g: optimizer.apply(g, variables))
        graph = step.get_concrete_function([tf.TensorSpec((3,))] * count).graph
        return sum(op.type != "Placeholder" for op in graph.get_operations())

    stock = launched(12, lambda o: o) - launched(2, lambda o: o)
    has_kernel = isinstance(make(), keras.optimizers.SGD | keras.optimizers.Adam)
    assert launched(12) - launched(2) <= (10 if has_kernel else stock)


def test_same_bits_on_any_thread_count():
    compiled, results = library.require(), []
    before = compiled.threads
    try:
        for threads in (1, 5):
            compiled.set_threads(threads)
            twins = Twins(lambda: keras.optimizers.Lamb(global_clipnorm=1.0), [(700, 701), (9,)])
            results.append([v.numpy() for v in twins.run(2).sides[0][1]])
    finally:
        compiled.set_threads(before)
    assert_close(*results, 0)


def test_a_gradient_of_the_wrong_shape():
    optimizer, variable = FusedOptimizer("adam"), keras.Variable(np.ones((2, 3), "float32"))
    optimizer.build([variable])
    step = tf.function(lambda g: optimizer.apply([g]), input_signature=[tf.TensorSpec(None)])
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"\(2, 3\).*\(3, 2\)"):
        step(tf.ones((3, 2)))
    assert_close(variable, np.ones((2, 3)), 0)
