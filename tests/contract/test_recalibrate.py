"""`recalibrate` sets the moving statistics to those of all the data, and nothing else."""

import keras
import numpy as np
import pytest
from keras import layers
from models import Norm, subclassed
from support import BACKEND, assert_close, normal, randomize, to_numpy

from keras_fastnorm import FusedBatchNormalization, convert, recalibrate

# The mean drifts far beyond the spread of any one batch.
X = normal((11, 3, 2)) + np.linspace(1000, 1050, 11, dtype="float32")[:, None, None]


def network(norm=Norm):
    stack = [norm(name="first"), layers.Dropout(0.5), Norm(name="frozen", trainable=False)]
    return randomize(keras.Sequential([keras.Input(X.shape[1:]), *stack, Norm(name="last")]))


def statistics(norm):
    return [to_numpy(norm.moving_mean), to_numpy(norm.moving_variance)]


def of(x):
    return [np.float64(x).mean((0, 1)), np.float64(x).var((0, 1))]


def state(model):
    return {variable.path: to_numpy(variable) for variable in model.variables}


class Batches(keras.utils.PyDataset):
    def __init__(self, batches, count=-1):
        super().__init__()
        self.batches, self.count = batches, len(batches) if count == -1 else count

    @property
    def num_batches(self):
        return self.count

    def __getitem__(self, index):
        batch = self.batches[index % len(self.batches)]
        if batch is None:
            raise OSError("unreadable")
        return batch, np.zeros(len(batch))


def dataset():
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices((X, X[:, 0, 0])).batch(4)


SOURCES = {
    "arrays": lambda: X,
    "PyDataset": lambda: Batches([X[:1], X[1:1], X[1:8], X[8:]]),
    "generator": lambda: ((batch,) for batch in (X[:6], X[6:])),
    **({"tf.data": dataset} if BACKEND == "tensorflow" else {}),
}


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
@pytest.mark.parametrize("make", [network, lambda: convert(network(FusedBatchNormalization))])
def test_exact_over_unequal_batches(source, make):
    model = make()
    before = state(model)
    assert recalibrate(model, source(), batch_size=4) is model
    assert_close(statistics(model.get_layer("first")), of(X), 2e-6)
    changed = {path for path, value in state(model).items() if (value != before[path]).any()}
    assert {tuple(path.split("/")[-2:]) for path in changed} == {
        (layer, name) for layer in ("first", "last") for name in ("moving_mean", "moving_variance")
    }
    assert not any("call" in vars(layer) for layer in model.layers[:2])


def test_steps_and_data_that_never_ends():
    model = recalibrate(network(), Batches([X[:2], X[2:5], X[5:]], None), steps=2)
    assert_close(statistics(model.get_layer("first")), of(X[:5]), 2e-6)
    with pytest.raises(ValueError, match="`steps`"):
        recalibrate(model, Batches([X], None))


def test_masks_shared_norms_and_other_axes():
    inputs, masked, shared, across = keras.Input(X.shape[1:]), Norm(), Norm(), Norm(1)
    outputs = [masked(layers.Masking()(inputs)), shared(inputs), shared(inputs * 2), across(inputs)]
    x = X.copy()
    x[5:, 1:] = 0
    recalibrate(convert(keras.Model(inputs, outputs)), x, batch_size=3)
    assert_close(statistics(masked), of(x[x.any(-1)][None]))
    assert_close(statistics(shared), of(np.concatenate([x, 2 * x])))
    assert_close(statistics(across), of(x.swapaxes(1, 2)))


def test_with_one_batch_a_subclassed_model_then_predicts_as_it_trains():
    model, x = convert(subclassed()), normal((4, 8, 8, 3))
    assert_close(recalibrate(model, x)(x), model(x, training=True), 5e-5)


@pytest.mark.parametrize(
    ("x", "options", "error", "words"),
    [
        (X[:0], {}, ValueError, "at least one sample"),
        (Batches([X[:0]]), {}, ValueError, "at least one sample"),
        (Batches([X, X, None]), {}, OSError, "unreadable"),
        (Batches([X, X * np.inf]), {}, ValueError, "finite inputs"),
        (X[..., :1], {}, ValueError, "shape"),
        (X, {"steps": 0}, ValueError, "`steps`"),
        (X, {"batch_size": 2.5}, ValueError, "`batch_size`"),
    ],
)
def test_after_an_error_all_is_as_before(x, options, error, words):
    model = network()
    before = state(model)
    with pytest.raises(error, match=words):
        recalibrate(model, x, **options)
    np.testing.assert_equal(state(model), before)
    assert not any("call" in vars(layer) for layer in model.layers)
