"""`benchmark` and `find_batch_size` take the data that `fit` takes."""

import keras
import numpy as np
import pytest
from support import BACKEND, normal

from keras_fastnorm import benchmark, find_batch_size
from keras_fastnorm.tools.timing import pairing

BATCH = normal((4, 3)), normal((4, 1), 1), np.float32([1, 2, 3, 4])


class Batches(keras.utils.PyDataset):
    num_batches = None  # it never ends

    def __getitem__(self, index):
        return BATCH


def generator():
    while True:
        yield BATCH


def backends_own():
    if BACKEND == "torch":
        from torch.utils.data import DataLoader

        return DataLoader(list(zip(*BATCH, strict=True)), 4)
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices(BATCH).batch(4).repeat()


SOURCES = {
    "arrays": lambda: dict(zip(("x", "y", "sample_weight"), BATCH, strict=True)),
    "PyDataset": lambda: {"x": Batches()},
    "generator": lambda: {"x": generator()},
    **({} if BACKEND == "jax" else {"own": lambda: {"x": backends_own()}}),
}


class Watched(keras.Sequential):
    def __init__(self):
        super().__init__([keras.Input((3,)), keras.layers.Dense(1)])
        self.compile("sgd", "mse")
        vars(self)["seen"] = []

    def train_on_batch(self, *batch, **options):
        vars(self)["seen"].append(batch)
        return super().train_on_batch(*batch, **options)


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("tool", ["benchmark", "find_batch_size"])
@pytest.mark.crossed
def test_the_steps_get_the_inputs_targets_and_weights(tool, source, monkeypatch):
    monkeypatch.setattr(pairing, "timer", lambda step: lambda: 1.0)
    model, data = Watched(), SOURCES[source]()
    if tool == "benchmark":
        assert "batch 2" in str(benchmark(model, **data, batch_size=2, rounds=1))
    else:
        assert find_batch_size(model, **data, max_batch_size=2) == 2
    for found, given in zip(model.seen[-1], BATCH, strict=True):
        np.testing.assert_array_equal(found, np.resize(given, found.shape))


def test_a_data_set_without_targets_or_without_samples():
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    with pytest.raises(ValueError, match="pass `y`"):
        find_batch_size(model, ((x,) for x, *_ in generator()))
    with pytest.raises(ValueError, match="at least one sample"):
        benchmark(model, (tuple(a[:0] for a in batch) for batch in generator()))
