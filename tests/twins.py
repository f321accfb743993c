"""A model that is converted, beside the same one that is not."""

import keras
import numpy as np
from support import BACKEND, assert_close, forward_backward, normal

from keras_fastnorm import convert, report


def twins(make):
    """Both have the same seeds, and the same random weights."""
    found = []
    for _ in range(2):
        keras.utils.set_random_seed(5)
        found.append(model := make())
        for index, weight in enumerate(model.trainable_weights):
            weight.assign(normal(weight.shape, index) / max(weight.shape[0], 4) ** 0.5)
    return convert(found[0]), found[1]


def seeded(function, *args, **kwargs):
    """PyTorch's dropout draws from its global generator."""
    keras.utils.set_random_seed(7)
    return function(*args, **kwargs)


def assert_same_pass(make, inputs, constants=(), training=True, traced=True, tolerance=2e-5):
    """Gives the converted model. Gradients are taken for `inputs`, and not for `constants`."""
    ours, stock = twins(make)
    constants = list(map(keras.ops.convert_to_tensor, constants))

    def one_pass(model):
        def call(*xs):
            given = [*xs, *constants]
            return model(given if len(given) > 1 else given[0], training=training)

        return seeded(forward_backward, model, inputs, call, traced or BACKEND == "jax")

    assert_close(one_pass(ours), one_pass(stock), tolerance)
    return ours


def nodes(model, name):
    """The lines of the model's programs in which our kernel runs an op."""
    lines = [line for program in report(model).programs for line in program.splitlines()]
    return [line for line in lines if f" = {name}(" in line and "# native" in line]


def reasons(model):
    found = report(model)
    return " ".join([*(row.reason for row in found.layers), *found.notes])


def padding(lengths, size):
    return np.arange(size) < np.array(lengths)[:, None]
