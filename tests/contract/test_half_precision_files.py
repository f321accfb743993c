"""After the callback in half precision, every file is the one that stock would write."""

import json
import pickle
import re
import shutil
import zipfile
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest
from keras.optimizers import LossScaleOptimizer
from packaging.version import Version
from stored_models import DATA, small_classifier
from support import BACKEND, assert_close, in_half, run_python

from keras_fastnorm import FastNormCallback, revert
from keras_fastnorm.patching import half_precision

pytestmark = pytest.mark.filterwarnings("ignore:mixed_float16 works on a CPU")
STORED = Path(__file__).parents[1] / "stored" / "float16"


def fit(model, *callbacks, **options):
    options = {"batch_size": 8, "shuffle": False, "verbose": 0, **options}
    return model.fit(*DATA, callbacks=list(callbacks), **options).history["loss"]


def state(model):
    return [variable.numpy() for variable in model.weights + model.optimizer.variables]


@pytest.fixture(params=["mixed_float16", "mixed_bfloat16"])
def model(request):
    model = small_classifier(hidden=True)
    fit(model, FastNormCallback(request.param), epochs=2)
    assert in_half(model)
    assert model.optimizer.iterations.numpy() > 0
    return model


def h5_contents(file):
    found = {}

    def note(name, item):
        values = item[()].tobytes() if isinstance(item, h5py.Dataset) else None
        found[name] = values, str(dict(item.attrs))

    with h5py.File(file) as opened:
        note("", opened)
        opened.visititems(note)
    return found


def contents(path):
    if path.suffix == ".h5":
        return h5_contents(path)
    with zipfile.ZipFile(path) as archive:
        # Those are addresses in memory.
        config = re.sub(r', "shared_object_id": \d+', "", archive.read("config.json").decode())
        return json.loads(config), h5_contents(archive.open("model.weights.h5"))


@pytest.mark.parametrize("name", ["m.keras", "m.weights.h5", "m.h5"])
def test_a_file_is_the_same_with_and_without_the_callbacks_changes(model, name, tmp_path):
    def written():
        save = keras.saving.save_weights if "weights" in name else keras.saving.save_model
        save(model, str(tmp_path / name), overwrite=True)
        return contents(tmp_path / name)

    ours = written()
    revert(model)
    assert ours == written()
    assert "float16" not in str(ours[0] if name == "m.keras" else ours)


def test_copies_are_stock_models(model):
    assert "float16" not in model.to_json()
    copy = pickle.loads(pickle.dumps(model))
    assert_close(state(copy), state(model), 0)
    for other in (copy, keras.models.clone_model(model)):
        assert {layer.compute_dtype for layer in other.layers} == {"float32"}
    tree = model.get_state_tree(value_format="numpy_array")
    keras.tree.assert_same_structure(tree, revert(model).get_state_tree(value_format="numpy_array"))


def test_quantizing_afterwards():
    model = keras.Sequential([keras.Input((4, 4, 3)), keras.layers.Dense(4), keras.layers.Dense(2)])
    FastNormCallback("mixed_float16").set_model(model)
    model.quantize("int8")
    assert {layer.dtype_policy.name for layer in model.layers} == {"int8_from_float32"}


def test_a_checkpoint_resumes_in_a_new_process_without_this_package(tmp_path):
    model, path = small_classifier(hidden=True), tmp_path / "m.weights.h5"
    checkpoint = keras.callbacks.ModelCheckpoint(path, save_weights_only=True)
    fit(model, FastNormCallback("mixed_float16"), checkpoint, epochs=3)
    assert model.optimizer.iterations.numpy() > 0 and in_half(model)
    script = """
        import sys, numpy as np
        from stored_models import small_classifier
        model = small_classifier(hidden=True)
        model.optimizer.build(model.trainable_variables)
        model.load_weights(sys.argv[1])
        np.savez(sys.argv[2], *(v.numpy() for v in model.weights + model.optimizer.variables))
    """
    run_python(script, path, tmp_path / "state.npz", package=False)
    assert_close(list(np.load(tmp_path / "state.npz").values()), state(model), 0)


def stored_state(scaler):
    """Eight weights, the scaler's four variables, and then Adam's."""
    values = list(np.load(STORED / "expected.npz").values())
    return values if scaler else values[:8] + values[12:]


@pytest.mark.skipif(Version(keras.__version__) < Version("3.16"), reason="Keras 3.16 wrote it")
def test_format_1_model_files_open_as_they_did():
    model = keras.saving.load_model(STORED / "model.keras")
    assert [layer.compute_dtype for layer in model.layers] == ["float16"] * 4 + ["float32"]
    assert_close(state(model), stored_state(scaler=True), 0)
    assert np.isfinite(fit(model, FastNormCallback()))
    model.compile("adam", "sparse_categorical_crossentropy")
    fit(model, FastNormCallback())
    assert isinstance(model.optimizer, LossScaleOptimizer)


@pytest.mark.parametrize("policy", ["mixed_float16", "float32"])
def test_format_1_backups_resume(policy, tmp_path):
    class Look(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.state = state(self.model)

    folder, look = shutil.copytree(STORED / "backup", tmp_path / "backup"), Look()
    callbacks = keras.callbacks.BackupAndRestore(folder), FastNormCallback(policy), look
    assert len(fit(small_classifier(), *callbacks, epochs=3)) == 1
    assert_close(look.state, stored_state(scaler=False), 0)


def test_format_1_weights_load_once_the_callback_is_applied():
    model = small_classifier()
    FastNormCallback("mixed_float16").set_model(model)
    model.load_weights(STORED / "backup" / "latest.weights.h5")
    assert_close(state(model), stored_state(scaler=False), 0)
    assert half_precision.state_of(model).scale == stored_state(scaler=True)[11]


on_tensorflow = pytest.mark.skipif(BACKEND != "tensorflow", reason="TensorFlow's own format")


@on_tensorflow
def test_tensorflows_checkpoints(model, tmp_path):
    import tensorflow as tf

    def written(name):
        checkpoint = tf.train.Checkpoint(model=model, optimizer=model.optimizer)
        return checkpoint.write(str(tmp_path / name))

    path, other = written("ours"), small_classifier(hidden=True)
    other.optimizer.build(other.trainable_variables)
    tf.train.Checkpoint(model=other, optimizer=other.optimizer).read(path).expect_partial()
    assert_close(state(other), state(model), 0)
    revert(model)
    assert tf.train.list_variables(path) == tf.train.list_variables(written("stock"))


@on_tensorflow
def test_format_1_tensorflow_checkpoints_open_in_a_scaler_of_ones_own():
    import tensorflow as tf

    model = small_classifier()
    model.compile(LossScaleOptimizer(keras.optimizers.Adam()), model.loss)
    model.optimizer.build(model.trainable_variables)
    checkpoint = tf.train.Checkpoint(model=model, optimizer=model.optimizer)
    checkpoint.read(str(STORED / "checkpoint")).expect_partial()
    assert_close(state(model), stored_state(scaler=True), 0)


@pytest.mark.skipif(BACKEND != "torch", reason="PyTorch's own format")
def test_torch_export(model):
    import torch

    x = torch.as_tensor(DATA[0])
    program = torch.export.export(model, (x,), strict=False)
    assert "float16" not in str(program.graph)
    assert_close(program.module()(x), revert(model)(x))


@pytest.mark.skipif(BACKEND != "jax", reason="JAX's own format")
def test_jax_export(model):
    import jax

    exported = jax.export.export(jax.jit(lambda x: model(x)))(DATA[0])
    assert "f16>" not in exported.mlir_module()
    assert_close(exported.call(DATA[0]), revert(model)(DATA[0]))
