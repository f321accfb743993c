"""The fused optimizer gives stock's weights and state, on every route."""

import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.optimizers import LossScaleOptimizer
from optimizer_table import SHAPES, WITH_KERNEL, Twins
from support import assert_close, normal
from tf_support import traced_ops

from keras_fastnorm import FusedOptimizer, optimizers
from keras_fastnorm.ops import library

RULES = pytest.mark.parametrize("make", WITH_KERNEL.values(), ids=WITH_KERNEL)
OPTIONS = {
    "clipnorm": {"clipnorm": 2.0},
    "clipvalue": {"clipvalue": 0.5},
    "global_clipnorm": {"global_clipnorm": 2.0},
    "decay": {"weight_decay": 0.3},
    "ema": {"use_ema": True, "ema_momentum": 0.8},
    "ema_overwrite": {"use_ema": True, "ema_momentum": 0.8, "ema_overwrite_frequency": 2},
    "accumulation": {"gradient_accumulation_steps": 3},
    "loss_scale_factor": {"loss_scale_factor": 8.0},
    "schedule": {"learning_rate": keras.optimizers.schedules.CosineDecay(0.05, 6)},
    "callable_rate": {"learning_rate": lambda: 0.02},
}
EVERYTHING = {
    **OPTIONS["global_clipnorm"], **OPTIONS["decay"], **OPTIONS["ema_overwrite"],
    **OPTIONS["accumulation"], **OPTIONS["loss_scale_factor"], **OPTIONS["schedule"],
}
ALL_OPTIONS = pytest.mark.parametrize("options", [{}, *OPTIONS.values()], ids=["none", *OPTIONS])


def adam(**options):
    return lambda: keras.optimizers.Adam(**{"learning_rate": 0.01, **options})


@RULES
def test_fifty_steps(route, make):
    Twins(lambda: make(0.01)).run(50, traced=True).check(route)


def built_in_without_kernel():
    known = {make.func for make in WITH_KERNEL.values()} | {keras.Optimizer, LossScaleOptimizer}
    classes = [c for _, c in inspect.getmembers(keras.optimizers, inspect.isclass)]
    usable = [c for c in classes if "learning_rate" in inspect.signature(c).parameters]
    return [c for c in usable if issubclass(c, keras.Optimizer) and c not in known]


class OwnUpdate(keras.optimizers.Adam):
    def update_step(self, gradient, variable, learning_rate):
        super().update_step(gradient * 0.5 + 1, variable, learning_rate)


@pytest.mark.parametrize("cls", [*built_in_without_kernel(), OwnUpdate])
def test_a_rule_with_no_kernel_runs_its_own_code(cls):
    twins = Twins(cls, [(3, 4), (5,)]).run(50, traced=True)
    twins.check("portable", 0)
    assert cls.__name__ in optimizers.route_of(twins.fused).reason


class OwnClipping(keras.optimizers.Adam):
    def _clip_gradients(self, grads):
        return [tf.tanh(g) for g in grads]


class OwnApply(keras.optimizers.Adam):
    def apply(self, grads, trainable_variables=None):
        super().apply([g + 1.0 for g in grads], trainable_variables)


@pytest.mark.parametrize("cls", [OwnClipping, OwnApply])
@pytest.mark.parametrize("scaler", [False, True])
def test_a_subclass_keeps_its_other_overrides(route, cls, scaler):
    def make():
        inner = cls(0.01, epsilon=0.1, loss_scale_factor=4.0)
        return LossScaleOptimizer(inner, 2.0) if scaler else inner

    Twins(make).run(3).check(route)


@ALL_OPTIONS
@pytest.mark.parametrize("traced", [False, True])
def test_options(route, options, traced):
    Twins(adam(epsilon=0.1, **options)).run(7, traced=traced).check(route)


@RULES
def test_all_options_at_once(make):
    Twins(lambda: make(**EVERYTHING)).run(7).check("native")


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


def test_decay_exclusions_and_constraints(route):
    twins = Twins(adam(weight_decay=2.0))
    for optimizer, variables in twins.sides:
        optimizer.exclude_from_weight_decay(var_list=[variables[2]], var_names=["v3"])
        variables[5].constraint = keras.constraints.NonNeg()
    twins.run(4).check(route)


def sparse(gradients, step):
    values = tf.constant(normal((3, 131), step))
    return [*gradients[:-1], tf.IndexedSlices(values, tf.constant([4, 9, 4]), tf.constant([130, 131]))]


@RULES
def test_sparse_gradients_with_repeated_indices(route, make):
    Twins(lambda: make(0.01)).run(3, sparse).check(route)


@pytest.mark.parametrize("name", sorted(set(OPTIONS) - {"loss_scale_factor"}))  # stock fails there
def test_sparse_gradients_with_options(name):
    Twins(adam(epsilon=0.1, **OPTIONS[name])).run(4, sparse).check("native")


@ALL_OPTIONS
@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_missing_gradients(route, options):
    def some(gradients, step):
        return [None if i == step % 6 else g for i, g in enumerate(gradients)]

    Twins(adam(**options)).run(7, some).check(route)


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


@pytest.mark.parametrize("picks", [[5, 2], [2, 3, 2]], ids=["subset", "repeated"])
def test_some_of_the_variables(route, picks):
    twins = Twins(adam(use_ema=True, weight_decay=0.0)).run(1)
    for optimizer, variables in twins.sides:
        optimizer.apply([normal(SHAPES[i]) for i in picks], [variables[i] for i in picks])
    twins.check(route)


def test_an_earlier_read_is_unchanged(route):
    twins = Twins(adam(use_ema=True)).run(1)
    optimizer, variables = twins.sides[0]
    reads = [v.value.read_value() for v in variables + optimizer.variables]
    expected = [read.numpy().copy() for read in reads]
    twins.run(1).check(route)
    assert_close(reads, expected, 0)


@pytest.mark.parametrize("name", ["adam", "rmsprop"])
def test_settings_changed_between_eager_steps(route, name):
    twins = Twins(WITH_KERNEL[name]).run(2)
    for optimizer, _ in twins.sides:
        optimizer.learning_rate, optimizer.epsilon, optimizer.loss_scale_factor = 0.1, 0.5, 2.0
    twins.run(2).check(route)


def overflowing(gradients, step):
    scaled = [g * 1024.0 for g in gradients]
    if step in (1, 5):
        scaled[3] += [0, 0, 0, 0, np.inf if step == 1 else np.nan]
    return scaled


def inside(scaler):
    FusedOptimizer(scaler.inner_optimizer)
    return scaler


@pytest.mark.parametrize("wrap", [FusedOptimizer, inside])
@pytest.mark.parametrize("options", [{}, {**EVERYTHING, "loss_scale_factor": None}], ids=["", "all"])
@pytest.mark.parametrize("traced", [False, True])
def test_loss_scaling(route, wrap, options, traced):
    def make():
        return LossScaleOptimizer(adam(epsilon=0.1, **options)(), 1024.0, dynamic_growth_steps=3)

    twins = Twins(make, wrap=wrap).run(8, overflowing, traced=traced)
    twins.check(route)
    assert int(twins.fused.inner_optimizer.variables[0].numpy()) == 6
    assert float(twins.fused.dynamic_scale.numpy()) == 512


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
def test_the_framework_route_takes_at_most_one_op_per_variable(make, monkeypatch):
    monkeypatch.setenv("KERAS_FASTNORM_ROUTE", "framework")

    def launched(count):
        optimizer = FusedOptimizer(make())
        optimizer.weight_decay = None
        variables = [keras.Variable(normal((3,), i)) for i in range(count)]
        optimizer.build(variables)
        step = tf.function(lambda g: optimizer.apply(g, variables))
        graph = step.get_concrete_function([tf.TensorSpec((3,))] * count).graph
        return sum(op.type != "Placeholder" for op in graph.get_operations())

    assert launched(12) - launched(2) <= 10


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


def test_the_result_is_the_stock_object():
    optimizer = keras.optimizers.AdamW()
    assert FusedOptimizer(FusedOptimizer(optimizer)) is optimizer
    assert type(optimizer) is keras.optimizers.AdamW
    assert type(FusedOptimizer("sgd")) is keras.optimizers.SGD


@pytest.mark.parametrize("bad", [None, 3, keras.optimizers.Adam, "adma"], ids=str)
def test_bad_argument(bad):
    with pytest.raises((TypeError, ValueError), match=r"Received|adma"):
        FusedOptimizer(bad)
