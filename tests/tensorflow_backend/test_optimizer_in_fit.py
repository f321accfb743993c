"""The fused optimizer with Keras' trainer, callbacks and files."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks
from keras.optimizers import LossScaleOptimizer
from optimizer_table import state_of
from support import LOSS, assert_close, images, run_python

from keras_fastnorm import FusedOptimizer, optimizers
from keras_fastnorm.graph import choices

X, Y = images(16, size=2)


def compiled(fused, **options):
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((2, 2, 3)),
            keras.layers.Flatten(),
            keras.layers.Dense(8, "tanh"),
            keras.layers.Dense(4, dtype="float32"),
        ]
    )
    optimizer = keras.optimizers.AdamW(0.01, **options)
    model.compile(FusedOptimizer(optimizer) if fused else optimizer, LOSS)
    return model


def fit(model, **options):
    model.fit(X, Y, batch_size=8, shuffle=False, verbose=0, **{"epochs": 2, **options})
    return model.get_weights(), state_of(model.optimizer)


CALLBACKS = {
    "plateau": lambda _: callbacks.ReduceLROnPlateau("loss", patience=0, min_delta=10),
    "scheduler": lambda _: callbacks.LearningRateScheduler(lambda epoch: 0.1 / (1 + epoch)),
    "swap": lambda _: callbacks.SwapEMAWeights(swap_on_epoch=True),
    "tensorboard": lambda folder: callbacks.TensorBoard(folder, update_freq="batch"),
}


@pytest.mark.parametrize(
    "route",
    ["native", "framework", pytest.param("portable", marks=pytest.mark.slow)],
    indirect=True,
)
@pytest.mark.parametrize("make", CALLBACKS.values(), ids=CALLBACKS)
@pytest.mark.crossed
def test_callbacks_work_with_no_retrace(route, make, tmp_path):
    results, traces = [], []
    for fused in (False, True):
        model = compiled(fused, use_ema=True)
        step = model.train_step
        model.train_step = lambda data, step=step, fused=fused: traces.append(fused) or step(data)
        results.append(fit(model, epochs=4, validation_data=(X, Y), callbacks=[make(tmp_path)]))
    assert_close(*results)
    assert traces.count(True) == traces.count(False) <= 2
    assert optimizers.route_of(model.optimizer).name == route


def test_compile_adds_loss_scaling_once(route):
    keras.config.set_dtype_policy("mixed_float16")
    model = compiled(True, epsilon=0.01)
    assert type(model.optimizer) is LossScaleOptimizer
    assert type(model.optimizer.inner_optimizer) is keras.optimizers.AdamW
    assert_close(fit(model), fit(compiled(False, epsilon=0.01)), 2.0**-10)
    assert optimizers.is_fused(model.optimizer)
    assert optimizers.route_of(model.optimizer).name == route


def test_wrapping_in_mid_training(route):
    stock, model = compiled(False), compiled(False)
    fit(stock), fit(model)
    model.compile(FusedOptimizer(model.optimizer), LOSS)
    assert_close(fit(model), fit(stock))
    assert choices.last(model.optimizer).route.name == route


def save(model, folder):
    model.save(folder / "m.keras")
    model.save_weights(folder / "m.weights.h5")
    tf.train.Checkpoint(model=model, optimizer=model.optimizer).write(str(folder / "ckpt"))


def test_stock_files_go_into_the_wrapper(tmp_path):
    stock = compiled(False)
    fit(stock)
    save(stock, tmp_path)
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    FusedOptimizer(loaded.optimizer)
    from_weights, from_checkpoint = compiled(True), compiled(True)
    for model in (from_weights, from_checkpoint):
        model.optimizer.build(model.trainable_variables)
    from_weights.load_weights(tmp_path / "m.weights.h5")
    checkpoint = tf.train.Checkpoint(model=from_checkpoint, optimizer=from_checkpoint.optimizer)
    checkpoint.read(str(tmp_path / "ckpt")).assert_existing_objects_matched()
    expected = fit(stock)
    for model in (loaded, from_weights, from_checkpoint):
        assert_close(fit(model), expected)


def test_the_wrappers_files_load_without_this_package(tmp_path):
    model = compiled(True)
    fit(model)
    save(model, tmp_path)
    np.savez(tmp_path / "expected.npz", *model.get_weights(), *state_of(model.optimizer))
    script = """
        import sys, keras, numpy as np, tensorflow as tf
        folder = sys.argv[1]
        model = keras.saving.load_model(f"{folder}/m.keras")
        variables = model.weights + model.optimizer.variables
        checkpoint = tf.train.Checkpoint(model=model, optimizer=model.optimizer)
        for load in (
            lambda: model.load_weights(f"{folder}/m.weights.h5"),
            lambda: checkpoint.read(f"{folder}/ckpt"),
            lambda: print("same"),
        ):
            values = np.load(f"{folder}/expected.npz").values()
            for v, expected in zip(variables, values, strict=True):
                np.testing.assert_array_equal(v.numpy(), expected)
                v.assign(v * 0)
            load()
    """
    assert run_python(script, tmp_path, package=False).strip() == "same"
