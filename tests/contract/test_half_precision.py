"""The callback's half precision never makes a working script fail or learn worse."""

import warnings

import keras
import numpy as np
import pytest
from keras import layers, ops
from keras.optimizers import LossScaleOptimizer
from support import (
    BACKEND,
    LOSS,
    assert_close,
    dtype_of,
    images,
    normal,
    residual_network,
    run_python,
)

from keras_fastnorm import FastNormCallback, backends, find_batch_size, hardware, report

pytestmark = pytest.mark.filterwarnings("ignore:mixed_float16 works on a CPU")
HALVES = pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
Norm = layers.BatchNormalization


def fit(model, x, y, *callbacks, loss="mse", optimizer="adam", steps_per_execution=1, **options):
    model.compile(optimizer, loss, steps_per_execution=steps_per_execution)
    options = {"batch_size": 16, "shuffle": False, "verbose": 0, **options}
    return model.fit(x, y, callbacks=list(callbacks), **options).history["loss"]


def half(model):
    return {x.name for x in model._flatten_layers() if x.compute_dtype != "float32"}


def narrowed(model, policy="mixed_bfloat16"):
    FastNormCallback(policy).set_model(model)
    return half(model)


def dense(name, units=4, **options):
    return layers.Dense(units, name=name, **options)


def chain(shape, *stack, dtype=None):
    return keras.Sequential([keras.Input(shape, dtype=dtype), *stack])


@pytest.fixture
def tensor_cores(monkeypatch):
    monkeypatch.setattr(hardware, "gpu_capabilities", lambda: [(8, 0)])


@HALVES
def test_a_table_with_incomes_learns_as_in_float32(policy):
    x = np.random.default_rng(0).uniform([18, 0], [80, 150_000], (64, 2)).astype("float32")
    y = x[:, 1:] / 75_000 - 1

    def losses(*callbacks):
        keras.utils.set_random_seed(0)
        first = dense("raw", 16), Norm(momentum=0.5), layers.ReLU()
        model = chain((2,), *first, dense("hidden", 16), dense("out", 1))
        return fit(model, x, y, *callbacks, epochs=8), half(model)

    (ours, names), (stock, _) = losses(FastNormCallback(policy)), losses()
    assert names == {"hidden"}
    assert stock[-1] < stock[0] / 2
    np.testing.assert_allclose(ours[-1], stock[-1], rtol=0.1)


def test_a_head_near_a_thousand_keeps_its_digits():
    bias = keras.initializers.Constant(1000)
    head = dense("out", 1, bias_initializer=bias), layers.Flatten()
    model, x = chain((3,), Norm(), dense("hidden"), *head), normal((16, 3))
    fit(model, x, 1000 + x[:, :1], FastNormCallback("mixed_bfloat16"))
    assert half(model) == {"hidden"}
    assert_close(model.predict(x, verbose=0) - 1000, model(x) - 1000, 0.02)


STARTS = {
    "raw": (lambda: [], set()),
    "a norm": (lambda: [Norm()], {"a", "b"}),
    "a layer norm": (lambda: [layers.LayerNormalization()], {"a", "b"}),
    "a frozen norm": (lambda: [Norm(trainable=False)], set()),
    "adapted": (lambda: [layers.Normalization(mean=5e4, variance=1e8)], {"a", "b"}),
    "not adapted": (lambda: [layers.Normalization()], set()),
    "a bounded activation": (lambda: [layers.Dense(3, "tanh")], {"a", "b"}),
    "scaled up again": (lambda: [Norm(), layers.Rescaling(1e5)], set()),
    "a user's code": (lambda: [Norm(), layers.Lambda(lambda x: x * 1e5)], set()),
}


@pytest.mark.parametrize("case", STARTS)
def test_where_it_starts(case):
    first, expected = STARTS[case]
    assert narrowed(chain((3,), *first(), dense("a"), dense("b"), dense("out"))) == expected


ENDS = {
    "weightless layers": lambda x: layers.Reshape((2, 2))(layers.Dropout(0.1)(layers.ReLU()(x))),
    "a norm": lambda x: layers.PReLU()(Norm()(x)),
    "ops": lambda x: ops.reshape(x, (-1, 2, 2)) + 1,
    "a nested model": lambda x: keras.Sequential([layers.Flatten()])(x),
    "an op that needs the range": lambda x: dense("after")(ops.exp(x)),
    "a large constant": lambda x: dense("after")(x * 1e4),
}


@pytest.mark.parametrize("case", ENDS)
def test_where_it_ends(case):
    x = keras.Input((3,))
    model = keras.Model(x, ENDS[case](dense("last")(dense("hidden")(Norm()(x)))))
    assert narrowed(model) == {"hidden"}


class WideAndDeep(keras.Model):
    def __init__(self):
        super().__init__()
        self.norm, self.deep, self.wide = Norm(), dense("deep"), dense("wide")
        self.join, self.mixed, self.out = layers.Concatenate(), dense("mixed"), dense("out", 1)

    def call(self, x):
        both = self.join([self.deep(self.norm(x)), self.wide(x)])
        return self.out(self.mixed(both)) * 2


def test_raw_tensors_are_followed_through_a_subclassed_call():
    model = WideAndDeep()
    fit(model, normal((16, 3)), normal((16, 1)), FastNormCallback("mixed_bfloat16"))
    assert half(model) == {"deep"}


def convolutions(*middle, **options):
    stack = [layers.Conv2D(4, 3, name="first"), *middle, layers.Conv2D(4, 3, name="second")]
    return chain((8, 8, 3), *stack, layers.Flatten(name="flat"), dense("out", 1), **options)


@pytest.mark.parametrize(
    ("mean", "deviation", "fits"),
    [(128, 60, True), (0, 1, True), (3e4, 2e4, False), (280, 1, False), (0, 1e-6, False)],
)
def test_images_are_narrowed_if_the_first_batch_has_an_images_range(mean, deviation, fits, capsys):
    x = normal((16, 8, 8, 3), 0, mean, deviation)
    plain, with_norm = convolutions(), convolutions(Norm(name="norm"))
    for model in (plain, with_norm):
        fit(model, x, normal((16, 1)), FastNormCallback("mixed_bfloat16"))
    assert half(plain) == ({"first", "second", "flat"} if fits else set())
    assert half(with_norm) == {"second", "flat"} | ({"first", "norm"} if fits else set())
    assert ("don't have an image's range" in capsys.readouterr().err) != fits


@pytest.mark.slow_on("jax", "torch")
def test_resnet50_starts_at_its_first_convolution():
    model = keras.applications.ResNet50(weights=None, input_shape=(32, 32, 3), classes=2)
    wide = {layer.name for layer in model.layers[1:]} - narrowed(model)
    assert wide == {"conv1_pad", "predictions"}


@pytest.mark.parametrize("how", ["argument", "policy object", "setter"])
def test_a_dtype_that_the_user_gave_wins(how):
    options = {"argument": {"dtype": "float32"}, "setter": {}}
    pinned = dense("pinned", **options.get(how, {"dtype": keras.DTypePolicy("float32")}))
    if how == "setter":
        pinned.dtype_policy = "float32"
    assert narrowed(chain((3,), Norm(), dense("a"), pinned, dense("b"), dense("out"))) == {"a", "b"}


def test_a_loaded_models_dtypes_are_not_taken_for_the_users(tmp_path):
    convolutions().save(tmp_path / "m.keras")
    assert narrowed(keras.saving.load_model(tmp_path / "m.keras")) == {"first", "second", "flat"}


def overflowing(start):
    """Its second layer's output passes 65504 once the inputs have grown."""
    large = keras.initializers.Constant(20)
    first = layers.Normalization(mean=0, variance=4), dense("a", kernel_initializer=large)
    stack = dense("b", kernel_initializer=large), Norm(), dense("c"), dense("out", 1)
    x = normal((96, 3), deviation=0.1)
    x[start * 16 :] *= 1e4
    return chain((3,), *first, *stack), x, normal((96, 1))


@pytest.mark.parametrize(
    ("steps", "start", "convert"), [(1, 0, True), (1, 4, False), (2, 0, False), (2, 4, True)]
)
def test_auto_goes_back_to_float32_after_an_overflow(tensor_cores, steps, start, convert):
    model, x, y = overflowing(start=start)
    callbacks = FastNormCallback(convert=convert), keras.callbacks.TerminateOnNaN()
    with pytest.warns(UserWarning, match="goes on in float32. Normalize the inputs") as caught:
        losses = fit(model, x, y, *callbacks, epochs=3, steps_per_execution=steps)
    assert sum("overflowed" in str(w.message) for w in caught) == 1
    assert len(losses) == 3
    assert all(np.isfinite(a).all() for a in (losses, *model.get_weights()))
    assert int(model.optimizer.iterations.numpy()) >= 12
    assert not half(model)
    assert not isinstance(model.optimizer, LossScaleOptimizer)
    assert "precision: float32, since the loss was not finite in float16" in str(report(model))
    fit(model, x, y, FastNormCallback())
    assert not half(model)


@pytest.mark.skipif(BACKEND != "jax", reason="there a step is made for its variables' shardings")
def test_going_back_to_float32_under_data_parallel():
    script = """
        import keras, numpy as np
        from contract.test_half_precision import FastNormCallback, fit, half, hardware, overflowing
        hardware.gpu_capabilities = lambda: [(8, 0)]
        keras.distribution.set_distribution(keras.distribution.DataParallel())
        model, x, y = overflowing(start=2)
        print(np.isfinite(fit(model, x, y, FastNormCallback())).all(), len(half(model)))
    """
    printed = run_python(script, XLA_FLAGS="--xla_force_host_platform_device_count=2")
    assert printed.split() == ["True", "0"]


def test_workers_never_decide_by_their_own_batch(tensor_cores, monkeypatch):
    """They would part ways. The loss scale is the same on all."""
    monkeypatch.setattr(backends.BACKEND.devices, "spans_processes", lambda model: True)
    assert narrowed(convolutions(Norm())) == {"second", "flat"}
    model, x, y = overflowing(start=0)
    with pytest.warns(UserWarning, match="step after step was skipped"):
        fit(model, x, y, FastNormCallback(), epochs=4)
    assert not half(model)


def test_float16_that_was_asked_for_gets_one_warning():
    model, x, y = overflowing(start=0)
    with pytest.warns(UserWarning, match='65504: the loss was not finite.*"mixed_bfloat16"') as got:
        fit(model, x, y, FastNormCallback("mixed_float16"), epochs=2)
    assert sum("overflowed" in str(w.message) for w in got) == 1
    assert half(model)


@pytest.mark.parametrize("own_scaler", [False, True])
def test_gradients_that_overflow_step_after_step(tensor_cores, own_scaler):
    model, x = chain((3,), Norm(), dense("hidden"), dense("out", 1)), normal((64, 3))
    optimizer = LossScaleOptimizer(keras.optimizers.Adam()) if own_scaler else "adam"
    with pytest.warns(UserWarning, match="step after step was skipped"):
        fit(model, x, 1e9 + x[:, :1], FastNormCallback(), epochs=6, optimizer=optimizer)
    assert int(model.optimizer.iterations.numpy()) == 24 - 16


def test_a_nan_in_the_data_is_not_blamed_on_float16(tensor_cores):
    model, x = chain((3,), Norm(), dense("hidden"), dense("out", 1)), normal((16, 3))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*overflowed")
        assert np.isnan(fit(model, x, x[:, :1] * np.nan, FastNormCallback()))


def test_auto_leaves_a_fixed_loss_scale_alone(tensor_cores, capsys):
    model, optimizer = residual_network(False), keras.optimizers.SGD(loss_scale_factor=8.0)
    fit(model, *images(), FastNormCallback(), loss=LOSS, optimizer=optimizer)
    assert not half(model)
    assert "fixed loss_scale_factor" in capsys.readouterr().err


def test_under_auto_only_training_is_in_half_precision(tensor_cores):
    model, (x, y) = residual_network(False), images()
    fit(model, x, y, FastNormCallback(), loss=LOSS)
    assert half(model)
    assert_close(model.predict(x, verbose=0), model(x))
    assert_close(model.evaluate(x, y, verbose=0), LOSS(y, model(x)))


def test_an_error_of_the_users_own_is_raised_and_costs_no_precision():
    model = residual_network(False)
    fit(model, *images(), FastNormCallback("mixed_bfloat16"), loss=LOSS)
    model.make_train_function(force=True)
    with pytest.raises(ValueError, match="shape"):
        model.train_on_batch(normal((4, 8, 8, 2)), np.zeros(4))
    assert half(model)


@HALVES
def test_other_uses_of_the_layers_keep_the_users_precision(policy):
    model, stock, (x, y) = residual_network(False), residual_network(False), images()
    fit(model, x, y, FastNormCallback(policy), loss=LOSS)
    stock.set_weights(model.get_weights())
    features = [keras.Model(m.input, m.get_layer("b1").output) for m in (model, stock)]
    assert_close(*(m.predict(x, verbose=0) for m in features))
    assert_close(model.call(ops.convert_to_tensor(x)), stock(x))
    assert dtype_of(model.get_layer("stem_conv")(x)) == "float32"
    assert_close(model.get_layer("stem_conv")(x), stock.get_layer("stem_conv")(x))


def test_the_optimizers_settings_stay_within_reach():
    model, optimizer = residual_network(False), keras.optimizers.SGD(momentum=0.9, clipnorm=2.0)
    fit(model, *images(), FastNormCallback("mixed_float16"), loss=LOSS, optimizer=optimizer)
    model.optimizer.momentum = 0.5
    assert (optimizer.momentum, model.optimizer.clipnorm) == (0.5, 2.0)
    assert model.optimizer.get_config() == optimizer.get_config()
    assert isinstance(model.optimizer, keras.optimizers.SGD)
    assert model.optimizer.dynamic_scale.numpy() >= 1


def test_small_gradients_survive_float16():
    def change(*callbacks):
        keras.utils.set_random_seed(0)
        model, x = chain((3,), Norm(), dense("hidden"), dense("out", 1)), normal((16, 3))
        before = model.get_layer("hidden").get_weights()[0]
        tiny = lambda y, p: 1e-8 * ops.square(y - p)  # noqa: E731
        fit(model, x, x[:, :1], *callbacks, loss=tiny, optimizer=keras.optimizers.SGD(1e7))
        return model.get_layer("hidden").get_weights()[0] - before

    ours, stock = change(FastNormCallback("mixed_float16")), change()
    np.testing.assert_allclose(ours, stock, atol=0.02 * np.abs(stock).max())


def test_a_model_with_no_input_gets_its_precision_and_its_scaler():
    model, x = keras.Sequential([Norm(), dense("hidden"), dense("out", 1)]), normal((64, 3))
    seen, call = [], model.layers[1].call
    vars(model.layers[1])["call"] = lambda x, **k: seen.append(dtype_of(x)) or call(x, **k)
    losses = fit(model, x, x[:, :1], FastNormCallback("mixed_float16"), epochs=6)
    assert (seen[-1], half(model)) == ("float16", {"hidden"})
    assert losses[-1] < losses[0]
    assert model.optimizer.dynamic_scale.numpy() >= 1


def test_find_batch_size_afterwards_leaves_the_scale():
    model, (x, y) = residual_network(False), images()
    fit(model, x, y, FastNormCallback("mixed_float16"), loss=LOSS)
    state = [model.optimizer.dynamic_scale, model.optimizer.step_counter, *model.weights]
    before = [variable.numpy() for variable in state]
    assert find_batch_size(model, x, y, max_batch_size=2) == 2
    assert_close(state, before, 0)
    assert half(model)
