"""The fused optimizer gives stock's weights and state, on every route."""

import inspect

import keras
import numpy as np
import pytest
from conftest import ROUTES
from exact_updates import Exact
from keras import ops
from keras.optimizers import LossScaleOptimizer
from optimizer_table import (
    ALL_OPTIONS,
    COSTLY_RULES,
    EVERYTHING,
    RULES,
    SHAPES,
    WITH_KERNEL,
    Twins,
    adam,
)
from support import BACKEND, BEST_ROUTE, assert_close, normal, optimizer_route, to_numpy

from keras_fastnorm import FusedOptimizer, optimizers
from keras_fastnorm.graph import choices

TRACED = pytest.mark.parametrize("traced", [False, True] if BACKEND == "tensorflow" else [False])

if BACKEND == "jax":

    @pytest.fixture
    def route():
        """There is only one for optimizers."""
        return "portable"


# Triton's interpreter takes seconds for these.
LONG_ROUTES = [pytest.param(name, marks=[pytest.mark.slow] * (name == "triton")) for name in ROUTES]
LONG_ROUTES = ["portable"] if BACKEND == "jax" else LONG_ROUTES


@RULES
@pytest.mark.parametrize("route", LONG_ROUTES, indirect=True)
@pytest.mark.crossed
@pytest.mark.slow_on("jax")
def test_fifty_steps(route, make):
    Twins(lambda: make(0.01)).run(50, traced=True).check(route)


@RULES
def test_against_the_equations(route, make):
    """Where both twins end in Keras' own update, as on JAX, only this can tell right from wrong."""
    twins = Twins(lambda: make(0.01))
    optimizer, variables = twins.sides[0]
    exact = [Exact(optimizer, to_numpy(variable)) for variable in variables]
    gradients = []
    twins.run(10, lambda given, step: gradients.append(given) or given).check(route)
    for step in gradients[:10]:
        for each, gradient in zip(exact, step, strict=True):
            each.step(to_numpy(gradient))
    assert_close(variables, [np.asarray(each.w) for each in exact])


def built_in_without_kernel():
    known = {make.func for make in WITH_KERNEL.values()} | {keras.Optimizer, LossScaleOptimizer}
    classes = [c for _, c in inspect.getmembers(keras.optimizers, inspect.isclass)]
    usable = [c for c in classes if "learning_rate" in inspect.signature(c).parameters]
    return [c for c in usable if issubclass(c, keras.Optimizer) and c not in known]


class OwnUpdate(keras.optimizers.Adam):
    def update_step(self, gradient, variable, learning_rate):
        super().update_step(gradient * 0.5 + 1, variable, learning_rate)


@pytest.mark.parametrize("cls", [*built_in_without_kernel(), OwnUpdate])
@pytest.mark.slow_on("jax")
def test_a_rule_with_no_kernel_runs_its_own_code(cls):
    if cls.__name__ == "Muon" and keras.__version__.startswith("3.12."):
        pytest.skip("stock Muon fails on these variables in that release")
    twins = Twins(cls, [(3, 4), (5,)]).run(50, traced=True)
    twins.check("portable", 0)
    assert BACKEND == "jax" or cls.__name__ in optimizers.route_of(twins.fused).reason


class OwnClipping(keras.optimizers.Adam):
    def _clip_gradients(self, grads):
        return [ops.tanh(g) for g in grads]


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
@TRACED
@pytest.mark.crossed
@pytest.mark.slow_on("jax")
def test_options(route, options, traced):
    Twins(adam(epsilon=0.1, **options)).run(7, traced=traced).check(route)


@COSTLY_RULES
def test_all_options_at_once(make):
    Twins(lambda: make(**EVERYTHING)).run(7).check(BEST_ROUTE)


def test_decay_exclusions_and_constraints(route):
    twins = Twins(adam(weight_decay=2.0))
    for optimizer, variables in twins.sides:
        optimizer.exclude_from_weight_decay(var_list=[variables[2]], var_names=["v3"])
        variables[5].constraint = keras.constraints.NonNeg()
    twins.run(4).check(route)


@ALL_OPTIONS
@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.slow_on("jax")
def test_missing_gradients(route, options):
    def some(gradients, step):
        return [None if i == step % 6 else g for i, g in enumerate(gradients)]

    Twins(adam(**options)).run(7, some).check(route)


@pytest.mark.parametrize("picks", [[5, 2], [2, 3, 2]], ids=["subset", "repeated"])
def test_some_of_the_variables(route, picks):
    twins = Twins(adam(use_ema=True, weight_decay=0.0)).run(1)
    for optimizer, variables in twins.sides:
        optimizer.apply(
            [ops.convert_to_tensor(normal(SHAPES[i])) for i in picks], [variables[i] for i in picks]
        )
    twins.check(route)


@pytest.mark.parametrize("name", ["adam", "rmsprop"])
def test_settings_changed_between_eager_steps(route, name):
    twins = Twins(WITH_KERNEL[name]).run(2)
    for optimizer, _ in twins.sides:
        optimizer.learning_rate, optimizer.epsilon, optimizer.loss_scale_factor = 0.1, 0.5, 2.0
    twins.run(2).check(route)


def overflowing(gradients, step):
    scaled = [g * 1024.0 for g in gradients]
    if step in (1, 5):
        scaled[3] += ops.array([0, 0, 0, 0, np.inf if step == 1 else np.nan], "float32")
    return scaled


def inside(scaler):
    FusedOptimizer(scaler.inner_optimizer)
    return scaler


@pytest.mark.parametrize("wrap", [FusedOptimizer, inside])
@pytest.mark.parametrize(
    "options", [{}, {**EVERYTHING, "loss_scale_factor": None}], ids=["", "all"]
)
@TRACED
@pytest.mark.crossed
def test_loss_scaling(route, wrap, options, traced):
    def make():
        return LossScaleOptimizer(adam(epsilon=0.1, **options)(), 1024.0, dynamic_growth_steps=3)

    twins = Twins(make, wrap=wrap).run(8, overflowing, traced=traced)
    twins.check(route)
    assert int(twins.fused.inner_optimizer.variables[0].numpy()) == 6
    assert float(twins.fused.dynamic_scale.numpy()) == 512


def test_the_result_is_the_stock_object():
    optimizer = keras.optimizers.AdamW()
    assert FusedOptimizer(FusedOptimizer(optimizer)) is optimizer
    assert type(optimizer) is type(keras.optimizers.AdamW())
    assert type(FusedOptimizer("sgd")) is type(keras.optimizers.SGD())


@pytest.mark.parametrize("bad", [None, 3, keras.optimizers.Adam, "adma"], ids=str)
def test_bad_argument(bad):
    with pytest.raises((TypeError, ValueError), match=r"Received|adma"):
        FusedOptimizer(bad)


@pytest.mark.skipif(BACKEND != "jax", reason="Keras supports it only there")
def test_stateless_apply():
    twins = Twins(adam(weight_decay=0.1, use_ema=True)).run(1)
    results = [
        optimizer.stateless_apply(
            [v.value for v in optimizer.variables],
            [ops.convert_to_tensor(normal(v.shape)) for v in variables],
            [v.value for v in variables],
        )
        for optimizer, variables in twins.sides
    ]
    assert_close(*results, 0)


@pytest.mark.skipif(not hasattr(keras.optimizers, "MultiOptimizer"), reason="Keras has none")
@pytest.mark.parametrize("by_function", [False, True])
def test_an_optimizer_for_each_layer(by_function):
    def make():
        first, others = keras.optimizers.SGD(0.1, 0.9), keras.optimizers.AdamW(0.01)
        if by_function:
            return keras.optimizers.MultiOptimizer(lambda v: first if v.name == "v0" else others)
        return keras.optimizers.MultiOptimizer(keras.optimizers.OptimizerMap(others, {"v0": first}))

    pair = Twins(make).run(3)
    assert_close(*(([*variables], [*optimizer.variables]) for optimizer, variables in pair.sides))
    routes = [choices.last(inner).route.name for inner in pair.fused.optimizers]
    assert routes == [optimizer_route("native")] * 2
    assert optimizers.route_of(pair.fused).name == optimizer_route("native")
