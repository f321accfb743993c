"""One table of optimizers, which drives every optimizer test, and a twin to compare them with."""

import functools

import keras
import pytest
from keras import optimizers as stock
from support import BACKEND, assert_close, normal, optimizer_route, to_numpy

from keras_fastnorm import FusedOptimizer
from keras_fastnorm.graph import choices

_ = functools.partial
WITH_KERNEL = {
    "sgd": _(stock.SGD),
    "momentum": _(stock.SGD, momentum=0.9),
    "nesterov": _(stock.SGD, momentum=0.9, nesterov=True),
    "adam": _(stock.Adam),
    "amsgrad": _(stock.Adam, amsgrad=True, beta_2=0.9),
    "adamw": _(stock.AdamW, weight_decay=0.1),
    "rmsprop": _(stock.RMSprop),
    "rmsprop_momentum": _(stock.RMSprop, momentum=0.5),
    "rmsprop_centered": _(stock.RMSprop, centered=True),
    "rmsprop_both": _(stock.RMSprop, momentum=0.5, centered=True),
    "adagrad": _(stock.Adagrad, epsilon=0.01),
    "lion": _(stock.Lion),
    "lamb": _(stock.Lamb),
}
SHAPES = [(), (1,), (7,), (3, 3, 2, 5), (0,), (130, 131)]
if BACKEND == "jax":  # it compiles each op for each shape, and runs no kernel of ours
    SHAPES = [(2, 5)] * 6
RULES = pytest.mark.parametrize("make", WITH_KERNEL.values(), ids=WITH_KERNEL)
# For all options at once, with which an eager step on JAX compiles a branch each time.
COSTLY_RULES = pytest.mark.parametrize(
    "make",
    [
        pytest.param(
            make, id=name, marks=[pytest.mark.slow] * (BACKEND == "jax" and name != "adam")
        )
        for name, make in WITH_KERNEL.items()
    ],
)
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
    **OPTIONS["global_clipnorm"],
    **OPTIONS["decay"],
    **OPTIONS["ema_overwrite"],
    **OPTIONS["accumulation"],
    **OPTIONS["loss_scale_factor"],
    **OPTIONS["schedule"],
}
ALL_OPTIONS = pytest.mark.parametrize("options", [{}, *OPTIONS.values()], ids=["none", *OPTIONS])


def adam(**options):
    return lambda: keras.optimizers.Adam(**{"learning_rate": 0.01, **options})


def state_of(optimizer):
    return [to_numpy(v) for v in optimizer.variables]


@functools.cache
def _jitted(optimizer):
    import jax

    return jax.jit(optimizer.stateless_apply)


class Twins:
    """A fused and a stock optimizer, each with its own copy of the same variables."""

    def __init__(self, make, shapes=SHAPES, variable=keras.Variable, wrap=FusedOptimizer):
        self.fused, self.stock = wrap(make()), make()
        self.sides = [
            (optimizer, [variable(normal(s, i), name=f"v{i}") for i, s in enumerate(shapes)])
            for optimizer in (self.fused, self.stock)
        ]
        self.steps_taken = 0

    def run(self, steps, edit=lambda gradients, step: gradients, traced=False, **options):
        for optimizer, variables in self.sides:
            if not optimizer.built:
                optimizer.build(variables)
            apply = functools.partial(self._apply, optimizer, variables)
            if traced and BACKEND == "tensorflow":
                import tensorflow as tf

                apply = tf.function(apply, **options)
            for step in range(self.steps_taken, self.steps_taken + steps):
                gradients = [
                    keras.ops.cast(normal(v.shape, 100 * step + i + 50), v.dtype)
                    for i, v in enumerate(variables)
                ]
                apply(edit(gradients, step))
        self.steps_taken += steps
        return self

    @staticmethod
    def _apply(optimizer, variables, gradients):
        if BACKEND != "jax" or not isinstance(optimizer, stock.LossScaleOptimizer):
            optimizer.apply_gradients(zip(gradients, variables, strict=True))
            return
        # There Keras' scaler works only this way.
        state = optimizer.variables
        new = _jitted(optimizer)([v.value for v in state], gradients, [v.value for v in variables])
        for variable, value in zip(variables + state, new[0] + new[1], strict=True):
            variable.assign(value)

    def check(self, route, tolerance=1e-5):
        results = [([to_numpy(v) for v in vs], state_of(o)) for o, vs in self.sides]
        assert_close(*results, tolerance)
        # Only our own code notes a choice, so this shows that the steps went through it.
        choice = choices.last(getattr(self.fused, "inner_optimizer", self.fused))
        assert choice.route.name == optimizer_route(route)
