"""`FastNormCallback` on a model that is already built and compiled."""

import os

import keras
import numpy as np
import pytest
from keras import layers
from keras.optimizers import LossScaleOptimizer
from models import Gan
from support import (
    BACKEND,
    LOSS,
    assert_close,
    dtype_of,
    images,
    in_half,
    norm_rows,
    normal,
    residual_network,
    set_up,
)

from keras_fastnorm import FastNormCallback, convert, hardware, optimizers, report, revert
from keras_fastnorm.graph import choices

pytestmark = pytest.mark.filterwarnings("ignore:mixed_float16 works on a CPU")
X, Y = images()


def fit(model, *callbacks, x=X, y=Y, **options):
    options = {"batch_size": 8, "shuffle": False, "verbose": 0, **options}
    return model.fit(x, y, callbacks=list(callbacks), **options).history["loss"]


def network(fused=True):
    model = residual_network(fused)
    model.compile(keras.optimizers.Adam(0.01), LOSS)
    return model


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_fitted_models_steps_really_change_dtype(dtype):
    model = network()
    fit(model, validation_data=(X, Y))
    model.predict(X, verbose=0)
    jit = model.jit_compile
    for run in (
        lambda: fit(model, FastNormCallback(f"mixed_{dtype}")),
        lambda: model.evaluate(X, Y, verbose=0),
        lambda: model.predict(X, verbose=0),
    ):
        assert np.isfinite(run()).all()
        assert choices.last(model.get_layer("a1_conv")).dtype == dtype
        assert dtype_of(model(X)) == "float32" and not in_half(model)
    assert (keras.config.dtype_policy().name, model.jit_compile) == ("float32", jit)


def test_float32_gives_stocks_results_and_one_line(capsys):
    stock, model = network(False), network(False)
    assert_close(fit(model, FastNormCallback("float32", conv_workspace_mb=7)), fit(stock))
    assert optimizers.is_fused(model.optimizer)
    assert os.environ["TF_USE_CUDNN_BATCHNORM_SPATIAL_PERSISTENT"] == "1"
    assert os.environ["TF_CUDNN_WORKSPACE_LIMIT_IN_MB"] == "7"
    (line,) = [x for x in capsys.readouterr().err.splitlines() if "keras_fastnorm" in x]
    assert f"optimizer {optimizers.route_of(model.optimizer).name}" in line
    assert "convolutions 5" in line and "norms 5 native" in line
    assert "persistent" not in line and "cuDNN" not in line


@pytest.mark.skipif(BACKEND != "tensorflow", reason="only there does the mode exist")
def test_the_line_names_the_persistent_mode_on_a_gpu(monkeypatch, capsys):
    monkeypatch.setattr(hardware, "has_gpu", lambda: True)
    set_up(FastNormCallback(persistent=True), network())
    assert "cuDNN's persistent mode on" in capsys.readouterr().err


class GanWithACall(Gan):
    def call(self, x):
        return self.generator(x)


@pytest.mark.skipif(BACKEND == "jax", reason="its train_step has another signature")
@pytest.mark.parametrize(
    ("make", "precision"), [(Gan, "auto"), (Gan, "mixed_bfloat16"), (GanWithACall, None)]
)
def test_all_of_a_gans_optimizers_are_fused_and_the_line_is_logged(make, precision, capsys):
    model, stock = make(), make()
    model.set_weights(stock.get_weights())
    for each, callbacks in ((model, [FastNormCallback(precision)]), (stock, [])):
        each.fit(X, batch_size=8, epochs=2, shuffle=False, verbose=0, callbacks=callbacks)
    # A bias before a norm gets rounding noise as its gradient, which Adam magnifies.
    kernels = [[w for w in each.trainable_weights if w.name != "bias"] for each in (model, stock)]
    assert_close(*kernels)
    (line,) = [x for x in capsys.readouterr().err.splitlines() if "keras_fastnorm" in x]
    assert "norms 2 native; optimizers native" in line
    assert report(model).notes[-2:] == ("critic_rule: native", "rules[0]: native")
    revert(model)
    assert not any(map(optimizers.is_fused, (model.critic_rule, *model.rules)))


def test_a_new_compile_undoes_only_the_optimizers_fusion():
    model = network(False)
    fit(model, FastNormCallback("mixed_bfloat16"))
    model.compile("adam", LOSS)
    fit(model)
    assert not optimizers.is_fused(model.optimizer)
    assert {row.route for row in norm_rows(model)} == {"native"}
    assert "a1_conv" in in_half(model)


def test_options_turn_parts_off():
    model = network()
    fit(model, FastNormCallback(None, False, fuse_optimizer=False))
    assert not optimizers.is_fused(model.optimizer)
    assert "TF_USE_CUDNN_BATCHNORM_SPATIAL_PERSISTENT" not in os.environ


def test_used_twice_it_keeps_the_optimizers_state():
    model, callback = network(), FastNormCallback("mixed_float16")
    fit(model)
    inner, before = model.optimizer, [v.numpy().copy() for v in model.optimizer.variables]
    callback.set_model(model)
    assert_close(inner.variables, before, 0)
    fit(model, callback)
    function = model.train_function
    fit(model, callback, FastNormCallback("mixed_float16"))
    assert (model.optimizer, model.train_function) == (inner, function)


class Stop(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        if epoch == 2:
            raise KeyboardInterrupt


@pytest.mark.parametrize("order", [1, -1])
def test_before_or_after_backup_and_restore(tmp_path, order):
    def callbacks(folder):
        backup = keras.callbacks.BackupAndRestore(tmp_path / folder)
        return [FastNormCallback("mixed_float16"), backup][::order]

    whole, resumed = network(), network()
    fit(whole, *callbacks("whole"), epochs=3)
    with pytest.raises(KeyboardInterrupt):
        fit(network(), *callbacks("parts"), Stop(), epochs=3)
    assert len(fit(resumed, *callbacks("parts"), epochs=3)) == 1
    assert_close(*[m.weights + m.optimizer.variables for m in (resumed, whole)])


def tabular():
    ids, large = keras.Input((1,)), keras.Input((2,))
    scaled = layers.Normalization(mean=1e5, variance=1e6, name="scale")(large)
    embedded = layers.Flatten(name="flat")(
        layers.Embedding(1100, 4, name="embed")(layers.Reshape((1,), name="ids")(ids))
    )
    x = layers.Concatenate(name="join")([scaled, embedded])
    x = layers.BatchNormalization(name="norm")(layers.Dense(8, name="hidden")(layers.Dense(8)(x)))
    model = keras.Model([ids, large], layers.Dense(1, name="out")(x) * 2)
    model.compile("adam", "mse")
    return model, [np.float32([[1001], [1003]] * 4), normal((8, 2), mean=1e5, deviation=1e3)]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_inputs_keep_their_precision_after_saving_too(tmp_path, dtype):
    model, x = tabular()
    table = model.get_layer("embed").get_weights()[0].copy()
    fit(model, FastNormCallback(f"mixed_{dtype}"), x=x, y=normal((8, 1)), epochs=12)
    moved = np.abs(model.get_layer("embed").get_weights()[0] - table).sum(1)
    assert list(np.flatnonzero(moved)) == [1001, 1003]
    assert in_half(model) == {"hidden", "norm"}

    model.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    assert_close(convert(loaded)(x), model(x), 0)
    assert_close(loaded.optimizer.variables, model.optimizer.variables, 0)
    for again, callbacks in ((model, []), (loaded, [FastNormCallback(f"mixed_{dtype}")])):
        again.compile("adam", "mse")
        assert np.isfinite(fit(again, *callbacks, x=x, y=normal((8, 1)))).all()
        assert in_half(again) == {"hidden", "norm"}


class OwnDense(layers.Dense):
    pass


def test_nested_models_and_users_layers():
    inner = keras.Sequential([layers.Conv2D(4, 1, name="conv"), layers.ReLU(name="relu")])
    head = keras.Sequential([layers.Dense(4, name="dense"), layers.Dense(4, name="out")])
    first = [keras.Input((8, 8, 3)), layers.Conv2D(3, 1), layers.MaxPooling2D(2)]
    model = keras.Sequential(
        [*first, inner, OwnDense(4), layers.GlobalMaxPooling2D(name="pool"), head]
    )
    model.compile("sgd", LOSS)
    fit(model, FastNormCallback("mixed_bfloat16"))
    assert in_half(model) == {"conv", "dense"}


class NeedsFloat32(keras.Model):
    def __init__(self):
        super().__init__()
        self.out, self.pool = layers.Dense(4), layers.GlobalAveragePooling2D()
        self.first, self.conv = layers.Conv2D(3, 1), layers.Conv2D(3, 1, name="conv")

    def call(self, x):
        y = self.conv(self.first(x))
        if dtype_of(y) != "float32":
            raise TypeError("float32 only")
        return self.out(self.pool(y))


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_a_subclassed_model_whose_code_needs_float32(policy):
    model = NeedsFloat32()
    model.compile("sgd", LOSS)
    assert np.isfinite(fit(model, FastNormCallback(policy)))
    assert in_half(model) == {"conv"}


def test_a_choice_against_loss_scaling_is_kept():
    keras.config.set_dtype_policy("mixed_float16")
    model = residual_network(fused=True)
    model.compile("sgd", LOSS, auto_scale_loss=False)
    fit(model, FastNormCallback())
    assert not isinstance(model.optimizer, LossScaleOptimizer)


def test_a_policy_that_needs_other_variables():
    with pytest.raises(ValueError, match="before building"):
        fit(network(), FastNormCallback("float64"))


def test_predict_on_a_model_that_is_not_compiled():
    model = residual_network(fused=True)
    assert_close(model.predict(X, verbose=0, callbacks=[FastNormCallback(None)]), model(X))
