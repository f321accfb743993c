"""One table of optimizers, which drives every optimizer test, and a twin to compare them with."""

import functools

import keras
import numpy as np
import tensorflow as tf
from keras import optimizers as stock
from support import assert_close, normal

from keras_fastnorm import FusedOptimizer, optimizers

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
SHAPES = [(), (1,), (7,), (3, 3, 2, 5), (0, 3), (130, 131)]


def state_of(optimizer):
    return [v.numpy().astype("float64") for v in optimizer.variables]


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
            apply = tf.function(apply, **options) if traced else apply
            for step in range(self.steps_taken, self.steps_taken + steps):
                gradients = [
                    tf.cast(normal(v.shape, 100 * step + i + 50), v.dtype)
                    for i, v in enumerate(variables)
                ]
                apply(edit(gradients, step))
        self.steps_taken += steps
        return self

    @staticmethod
    def _apply(optimizer, variables, gradients):
        optimizer.apply_gradients(zip(gradients, variables, strict=True))

    def check(self, route, tolerance=1e-5):
        results = [([np.float64(v) for v in vs], state_of(o)) for o, vs in self.sides]
        assert_close(*results, tolerance)
        assert optimizers.route_of(self.fused).name == route
