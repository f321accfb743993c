"""Nothing locks a user in: `to_stock`, and the files of a converted model."""

import pickle

import keras
import numpy as np
import pytest
from keras import layers
from models import Subclassed, conv, functional, residual, twins
from support import (
    BACKEND,
    LOSS,
    assert_close,
    forward_backward,
    images,
    in_half,
    norm_rows,
    normal,
    randomize,
    residual_network,
    run_python,
    to_numpy,
)

from keras_fastnorm import FastNormCallback, convert, fold, report, to_stock
from keras_fastnorm import FusedBatchNormalization as Fused

X = normal((3, 8, 8, 3))


def nested_and_shared():
    norm = Fused(activation="silu", momentum=0.5, name="shared")
    inner = keras.Sequential([conv(), norm, conv(), Fused(scale=False, name="shared_add")])
    return functional(lambda x: {"a": norm(conv()(inner(x)), residual=x) * 2, "b": x})


def unusual():
    prelu = Fused(activation=layers.PReLU("glorot_uniform"), activity_regularizer="l2")
    scale = layers.Normalization()
    model = keras.Sequential([keras.Input((8, 8, 3)), scale, prelu, Fused(trainable=False)])
    scale.adapt(X * 3 + 1)
    return model


@pytest.mark.parametrize("make", [lambda: residual_network(True), nested_and_shared, unusual])
@pytest.mark.slow_on("jax")
def test_the_same_results_from_stock_layers(make):
    model = randomize(make())
    stock = to_stock(model)
    assert "keras_fastnorm" not in stock.to_json()
    assert (type(stock), stock.name) == (type(model), model.name)
    assert not set(map(id, stock.weights)) & set(map(id, model.weights))
    assert [row.layer for row in norm_rows(stock)] == [row.layer for row in norm_rows(model)]
    assert_close(*(forward_backward(m, [X], training=True) for m in (stock, model)))
    assert_close(stock(X), model(X))
    assert_close(stock.losses, model.losses)


def swish(x):
    """It has the name of one of Keras' own."""
    return x * keras.ops.sigmoid(3 * x)


class Penalty(keras.Regularizer):
    def __call__(self, weight):
        return keras.ops.sum(weight**4)


class Gate(layers.Layer):
    """It has no config, and it reaches its state through a closure and a dict."""

    def __init__(self, function):
        super().__init__()
        self.steps = {"z": layers.Dense(4, function), "a": lambda x: x * self.gain}

    def build(self, shape):
        self.gain = self.add_weight(shape=shape[-1:], initializer="normal")
        self.steps["z"].build(shape)

    def call(self, x):
        for step in self.steps.values():
            x = step(x)
        return x


class Scaled(layers.Dense):
    """The config that it inherits leaves `factor` out."""

    def __init__(self, units, factor=1.0, **kwargs):
        super().__init__(units, **kwargs)
        self.factor = factor

    def call(self, x):
        return super().call(x) * self.factor


class Doubled(keras.Model):
    def __init__(self, inner):
        inputs = keras.Input((8, 8, 4))
        super().__init__(inputs, inner(inputs))

    def call(self, x):
        return 2 * super().call(x)


class Head(keras.Model):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def call(self, x):
        return self.inner(x)


def used_before():
    head = convert(Head(layers.Dense(4)))
    head.compile("sgd", "mse")
    head.predict_on_batch(normal((1, 8, 8, 4)))
    return head


UNSERIALIZABLE = {
    "lambda": lambda: layers.Lambda(lambda t: keras.ops.tanh(t) / 255),
    "activation": lambda: layers.Conv2D(4, 1, activation=swish),
    "regularizer": lambda: layers.Dense(4, kernel_regularizer=Penalty()),
    "fused": lambda: Fused(activation=lambda t: t * t, gamma_regularizer=Penalty()),
    "no config": lambda: Gate(swish),
    "part of a config": lambda: Scaled(4, factor=3.0),
    "wrapped": lambda: layers.TimeDistributed(keras.Sequential([Scaled(4, factor=3.0)])),
    "own call": lambda: Doubled(Gate(swish)),
    "subclassed": used_before,
}


@pytest.mark.parametrize("rewrite", [to_stock, fold])
@pytest.mark.parametrize("name", UNSERIALIZABLE)
@pytest.mark.filterwarnings("ignore:keras_fastnorm. these norms were not folded")
def test_layers_that_no_config_describes(name, rewrite):
    model = randomize(functional(lambda x: Fused()(UNSERIALIZABLE[name]()(x))))
    expected = to_numpy(model(X))
    copy = rewrite(convert(model))
    if rewrite is to_stock:
        assert_close(copy.losses, model.losses)
        assert_close(*(forward_backward(m, [X], training=False) for m in (copy, model)))
    for weight in model.weights:
        weight.assign(weight * 0 + 7)
    assert_close(copy(X), expected)
    assert_close(copy.predict_on_batch(X), expected)


def adapted():
    layer = layers.Normalization()
    layer.adapt(normal((9, 4), mean=2))
    return layer


def with_lora():
    layer = layers.Dense(4)
    layer.build((4,))
    layer.enable_lora(2, b_initializer="ones")
    return layer


def quantized():
    layer = layers.Dense(4)
    layer.build((4,))
    layer.quantize("int8")
    return layer


def torch_module():
    import torch

    return layers.TorchModuleWrapper(torch.nn.Linear(4, 4), output_shape=(None, 3, 4))


@pytest.mark.parametrize(
    "make",
    [
        *(adapted, with_lora, quantized),
        lambda: layers.Bidirectional(layers.GRU(2, dropout=0.5, seed=1)),
        lambda: layers.SpectralNormalization(layers.Dense(2)),
        lambda: layers.Dropout(0.5, seed=1),
        lambda: lambda x: layers.MultiHeadAttention(2, 2)(x, x),
        pytest.param(torch_module, marks=pytest.mark.skipif(BACKEND != "torch", reason="its own")),
    ],
)
def test_stock_layers_are_copied_with_all_their_state(make, tmp_path):
    inputs, x = keras.Input((3, 4)), normal((2, 3, 4))
    model = randomize(keras.Model(inputs, make()(Fused()(inputs))))
    copy = to_stock(model)
    assert_close(copy(x, training=True), model(x, training=True))
    expected = to_numpy(model(x))
    for variable in model.variables:
        variable.assign(np.ones(variable.shape))
    assert_close(copy(x), expected)
    copy.save(tmp_path / "m.keras")
    assert_close(keras.saving.load_model(tmp_path / "m.keras", safe_mode=False)(x), expected)


@pytest.mark.skipif(BACKEND != "tensorflow", reason="strings")
def test_a_vocabulary_is_copied(tmp_path):
    words, text = layers.TextVectorization(output_sequence_length=3), ["b a c", "c c"]
    words.adapt(text)
    stack = [keras.Input((), dtype="string"), words, layers.Embedding(9, 2), Fused()]
    model, x = keras.Sequential(stack), keras.ops.convert_to_tensor(text)
    copy, expected = to_stock(model), model(x)
    words.adapt(["d e"])
    copy.save(tmp_path / "m.keras")
    assert_close([copy(x), keras.saving.load_model(tmp_path / "m.keras")(x)], [expected] * 2)


@pytest.mark.slow_on("jax", "torch")
@pytest.mark.parametrize("rewrite", [to_stock, fold])
def test_a_copy_has_the_users_precision_and_none_of_our_patches(rewrite):
    def fit(model):
        model.compile("sgd", LOSS)
        model.fit(*images(), callbacks=[FastNormCallback("mixed_bfloat16")], verbose=0)
        return model

    model = fit(keras.models.clone_model(residual_network(fused=True)))
    copy = rewrite(model)
    assert {x.dtype_policy.name for x in copy.layers} == {"float32"}
    assert {row.route for row in report(copy).layers} == {"stock"}
    assert_close(copy.predict_on_batch(X), model(X))
    name = "a2" if rewrite is to_stock else "a2_conv"
    assert name in in_half(fit(copy))


class Holder(layers.Layer):
    def __init__(self):
        super().__init__(name="holder")
        self.norm = Fused()

    def call(self, x):
        return self.norm(x)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (Subclassed, "Received: Subclassed"),
        (lambda: None, "Received: None"),
        (lambda: keras.Sequential([Fused()]), "Expected a built model"),
        (lambda: functional(Holder()), "Can't rewrite holder"),
    ],
)
def test_what_cannot_be_rewritten(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        to_stock(make())


@pytest.mark.slow_on("jax", "torch")
def test_files_load_without_this_package(tmp_path):
    converted = residual_network(fused=False)
    converted.compile("adam", LOSS)
    converted.fit(*images(), callbacks=[FastNormCallback("float32")], verbose=0)
    models = {"converted": converted, "stock": to_stock(randomize(residual_network(fused=True)))}
    for name, model in models.items():
        model.save(tmp_path / f"{name}.keras")
        model.save_weights(tmp_path / f"{name}.weights.h5")
        np.savez(tmp_path / f"{name}.npz", x=X, y=model.predict(X, verbose=0))
    script = """
        import sys, keras, numpy as np
        for stem in sys.argv[1:]:
            model, data = keras.saving.load_model(f"{stem}.keras"), np.load(f"{stem}.npz")
            blank = keras.models.clone_model(model)
            blank.load_weights(f"{stem}.weights.h5")
            for each in (model, blank):
                np.testing.assert_allclose(each.predict(data["x"], verbose=0), data["y"], atol=1e-4)
                print("same")
    """
    printed = run_python(script, *(tmp_path / name for name in models), package=False)
    assert printed.split() == ["same"] * 4


def test_stock_weights_load_into_a_converted_model(tmp_path):
    stock, model = twins(residual)[0], convert(residual())
    stock.save_weights(tmp_path / "m.weights.h5")
    model.load_weights(tmp_path / "m.weights.h5")
    assert_close(model(X), stock(X))
    assert_close(pickle.loads(pickle.dumps(model))(X), stock(X), 0)
