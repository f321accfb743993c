"""What the layer stores, and what it loads."""

import pickle
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers
from packaging.version import Version
from support import assert_close, images, randomize, residual_network

from keras_fastnorm import FusedBatchNormalization


def plain(norm):
    return keras.Sequential(
        [keras.Input((8, 8, 3)), norm(), layers.Conv2D(4, 3), norm(scale=False), layers.ReLU()]
    )


@pytest.mark.parametrize("order", [1, -1])
def test_weights_files_are_interchangeable_with_stock(tmp_path, order):
    source, target = [plain(layers.BatchNormalization), plain(FusedBatchNormalization)][::order]
    randomize(source).save_weights(tmp_path / "m.weights.h5")
    target.load_weights(tmp_path / "m.weights.h5")
    assert_close(target(images()[0]), source(images()[0]))


def saved(model, tmp_path):
    model.save(tmp_path / "m.keras")
    return keras.saving.load_model(tmp_path / "m.keras")


def cloned(model, _):
    clone = keras.models.clone_model(model)
    clone.set_weights(model.get_weights())
    return clone


@pytest.mark.parametrize("copy", [saved, cloned, lambda m, _: pickle.loads(pickle.dumps(m))])
def test_round_trip(tmp_path, copy):
    model = randomize(residual_network(fused=True))
    loaded = copy(model, tmp_path)
    assert type(loaded.get_layer("a2")) is FusedBatchNormalization
    assert_close(loaded(images()[0]), model(images()[0]), 0)


def test_a_layer_as_the_activation(tmp_path):
    norm = FusedBatchNormalization(activation=layers.PReLU("ones", shared_axes=[1, 2]))
    model = randomize(keras.Sequential([keras.Input((8, 8, 3)), norm]))
    norm.activation.alpha.assign(norm.activation.alpha * 0.3)
    assert_close(saved(model, tmp_path)(images()[0]), model(images()[0]), 0)


def test_the_stored_names_never_change():
    config = keras.saving.serialize_keras_object(FusedBatchNormalization(activation="relu"))
    assert config["class_name"] == "BatchNormalization"
    assert config["registered_name"] == "keras_fastnorm>FusedBatchNormalization"
    assert config["config"]["activation"] == "relu"


def test_stock_files_still_load_as_stock(tmp_path):
    loaded = saved(plain(layers.BatchNormalization), tmp_path)
    assert type(loaded.layers[0]) is layers.BatchNormalization


@pytest.mark.skipif(
    Version(keras.__version__) < Version("3.16"), reason="Keras can't read a newer Keras' layers"
)
def test_a_file_from_the_first_release_opens_whole():
    model = keras.saving.load_model(Path(__file__).parents[1] / "stored" / "0.1.0.keras")
    assert type(model.get_layer("norm")) is FusedBatchNormalization
    assert int(model.optimizer.iterations.numpy()) == 1
    assert_close(model(np.float32([[1, 2, 3]])), np.float32([[2.508836, 4.033342, 4.243467]]))
