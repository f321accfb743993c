"""The fused optimizer under `tf.distribute`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.optimizers import LossScaleOptimizer
from optimizer_table import OPTIONS, RULES, SHAPES, adam, state_of
from support import assert_close, normal
from tf_support import count_ops, per_replica, two_replicas
from workers import run_workers

from keras_fastnorm import FusedOptimizer, optimizers
from keras_fastnorm.backends.tensorflow import all_reduce


class Replicated:
    def __init__(self, make, shapes=SHAPES):
        self.strategy, self.shapes = two_replicas(), shapes
        with self.strategy.scope():
            self.optimizer = make()
            self.variables = [keras.Variable(normal(s, i)) for i, s in enumerate(shapes)]
            self.optimizer.build(self.variables)
        self.step = tf.function(
            lambda g: self.strategy.run(lambda own: self.optimizer.apply(own, self.variables), (g,))
        )

    def gradients(self, step, spoil=False):
        shards = [[normal(s, 10 * step + r) for s in self.shapes] for r in range(2)]
        if spoil:
            shards[1][2][0] = np.inf
        return per_replica(self.strategy, shards)

    def run(self, steps, overflow_at=None):
        for step in range(steps):
            self.step(self.gradients(step, step == overflow_at))
        for variable in self.variables + self.optimizer.variables:
            assert_close(*self.strategy.experimental_local_results(variable.value), 0)
        return self

    def state(self):
        return [v.numpy() for v in self.variables], state_of(self.optimizer)


def check(make, route):
    fused = Replicated(lambda: FusedOptimizer(make())).run(4)
    assert_close(fused.state(), Replicated(make).run(4).state())
    assert optimizers.route_of(fused.optimizer).name == route


@RULES
def test_rules(make):
    check(lambda: make(0.01), "native")


@pytest.mark.parametrize("make", [adam(), keras.optimizers.RMSprop], ids=["op", "xla"])
@pytest.mark.crossed
def test_routes(route, make):
    check(make, route)


@pytest.mark.parametrize("name", ["clipnorm", "global_clipnorm", "decay", "ema", "schedule"])
def test_options(name):
    check(adam(epsilon=0.1, **OPTIONS[name]), "native")


def test_accumulation():
    """Stock can't trace it here, so the judge is one replica with the summed gradients."""
    make = adam(epsilon=0.1, gradient_accumulation_steps=2)
    fused = Replicated(lambda: FusedOptimizer(make())).run(4)
    stock, variables = make(), [keras.Variable(normal(s, i)) for i, s in enumerate(SHAPES)]
    for step in range(4):
        summed = [tf.constant(normal(s, 10 * step) + normal(s, 10 * step + 1)) for s in SHAPES]
        stock.apply(summed, variables)
    assert_close(fused.state()[0], variables)


WRAPS = {
    "outside": lambda inner: FusedOptimizer(LossScaleOptimizer(inner, 4.0)),
    "inside": lambda inner: LossScaleOptimizer(FusedOptimizer(inner), 4.0),
}


@pytest.mark.parametrize("wrap", WRAPS.values(), ids=WRAPS)
@pytest.mark.crossed
def test_an_overflow_on_one_replica_skips_the_step_on_all(route, wrap):
    fused = Replicated(lambda: wrap(adam(epsilon=0.1)())).run(3, overflow_at=2)
    stock = Replicated(lambda: LossScaleOptimizer(adam(epsilon=0.1)(), 4.0)).run(2)
    assert_close(fused.state()[0], stock.state()[0])
    assert float(fused.optimizer.dynamic_scale.numpy()) == 2


def test_gradients_travel_in_packs_to_one_apply_per_replica():
    def ops(count):
        fused = Replicated(lambda: FusedOptimizer("adam"), [(3,)] * count)
        return count_ops(fused.step.get_concrete_function(fused.gradients(0)).graph.as_graph_def())

    few, many = ops(2), ops(20)
    assert many["FastNormUpdate"] == 2
    messages = [
        sum(n for op, n in c.items() if op.startswith(("Collective", "AddN"))) for c in (few, many)
    ]
    assert messages[0] == messages[1] > 0


def test_large_gradients_are_not_copied_into_packs():
    assert all_reduce.plan([5, 1 << 20, 600_000, 600_000, 7]) == [[1], [0, 2, 3], [4]]


def test_two_worker_processes():
    script = """
        import keras, numpy as np, tensorflow as tf
        strategy = tf.distribute.MultiWorkerMirroredStrategy()
        from keras_fastnorm import FusedOptimizer, optimizers
        index = strategy.cluster_resolver.task_id
        with strategy.scope():
            inner = keras.optimizers.SGD(1.0, momentum=0.5)
            optimizer = FusedOptimizer(keras.optimizers.LossScaleOptimizer(inner, 4.0))
            variables = [keras.Variable(np.zeros(n, "float32")) for n in (2, 1)]
            optimizer.build(variables)

        @tf.function
        def step(value):
            strategy.run(lambda: optimizer.apply([tf.fill(v.shape, value) for v in variables]))

        for values in ((4.0, 8.0), (1.0, np.inf), (2.0, 6.0)):
            step(tf.constant(values[index]))
        weights = np.concatenate([v.numpy() for v in variables]).tolist()
        scale = float(optimizer.dynamic_scale.numpy())
        print("result:", weights, scale, optimizers.route_of(optimizer).name)
    """
    # Unscaled sums of 3 and 4: the velocity is -3, then -5.5.
    assert run_workers(script) == ["[-8.5, -8.5, -8.5] 2.0 native"] * 2
