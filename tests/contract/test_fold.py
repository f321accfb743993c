"""`fold` predicts the same with no norms, and names those that must stay."""

import warnings

import keras
import numpy as np
import pytest
from keras import layers
from models import Norm, functional, nested, subclassed
from packaging.version import Version
from support import BACKEND, assert_close, normal, randomize, residual_network

from keras_fastnorm import FusedBatchNormalization, convert, fold, to_stock

X = normal((2, 8, 8, 3))
BIAS = {"bias_initializer": "ones"}


def norms_of(model):
    return [x.name for x in model._flatten_layers() if isinstance(x, Norm)]


def every_host():
    stack = [layers.Conv2D(4, 3, **BIAS), Norm(), layers.ReLU()]
    stack += [layers.DepthwiseConv2D(2, depth_multiplier=2, use_bias=False), Norm(center=False)]
    stack += [layers.SeparableConv2D(3, 2, **BIAS), Norm(scale=False, epsilon=0.1)]
    stack += [layers.Conv2DTranspose(2, 2, 2, use_bias=False), Norm(3), layers.Reshape((-1, 2))]
    stack += [layers.Conv1D(3, 2, padding="causal"), Norm(), layers.Flatten()]
    model = keras.Sequential([keras.Input(X.shape[1:]), *stack, layers.Dense(3, **BIAS), Norm()])
    model.layers[-2].enable_lora(2, b_initializer="ones")
    return model


@pytest.mark.parametrize("make", [every_host, nested, lambda: residual_network(fused=True)])
def test_all_norms_go(make, tmp_path):
    model = convert(randomize(make()))
    before = model.get_weights()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "keras_fastnorm")
        folded = fold(model)
    assert not norms_of(folded) and not folded.compiled
    assert isinstance(folded, keras.Sequential) == isinstance(model, keras.Sequential)
    assert all(type(x).__module__.startswith("keras.") for x in folded._flatten_layers())
    folded.save(tmp_path / "folded.keras")
    loaded = keras.saving.load_model(tmp_path / "folded.keras")
    assert_close(loaded.predict_on_batch(X), model.predict_on_batch(X))
    assert not set(map(id, folded.weights)) & set(map(id, model.weights))
    np.testing.assert_equal(model.get_weights(), before)


class Wrapper(layers.Layer):
    def build(self, shape):
        self.norm = Norm(name="stays")
        self.norm.build(shape)

    def call(self, x):
        return self.norm(x)


def shared_norm(x):
    norm = Norm(name="stays")
    return norm(layers.Dense(4)(norm(x)))


def shared_convolution(x):
    conv = layers.Conv2D(4, 1, name="twice")
    return conv(Norm(name="stays")(conv(x)))


def tied(x):
    dense = layers.Dense(4, name="twice")
    return layers.TimeDistributed(dense)(Norm(name="stays")(dense(x)))


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (shared_norm, "it is shared"),
        (shared_convolution, "twice is shared"),
        (tied, "twice is shared"),
        (lambda x: Norm(name="stays")(x) + x, "is used twice"),
        (lambda x: [Norm(name="stays")(x), x], "is used twice"),
        (lambda x: Norm(name="stays")(layers.ReLU()(x)), "follows an activation"),
        (lambda x: Norm(name="stays")(layers.Dense(2, "relu")(x)), "has an activation"),
        (lambda x: Norm(1, name="stays")(x), "its axis"),
        (lambda x: Norm(name="stays")(x, training=True), "training=True"),
        (lambda x: Wrapper()(x), "own code"),
    ],
)
def test_a_norm_that_cannot_be_folded_stays_and_is_named(body, reason):
    model = randomize(functional(lambda x: body(layers.Dense(4)(Norm()(x)))))
    with pytest.warns(UserWarning, match=rf"not folded: stays \([^;]*{reason}"):
        folded = fold(model)
    assert norms_of(folded) == ["stays"]
    assert_close(folded(X), model(X))


def with_a_lambda(norm=Norm):
    stack = [layers.Lambda(lambda t: t / 255), layers.Conv2D(4, 3), norm(), layers.Flatten()]
    return randomize(keras.Sequential([keras.Input(X.shape[1:]), *stack, layers.Dense(2)]))


def test_a_model_with_a_lambda():
    model = with_a_lambda()
    folded = fold(model)
    assert not norms_of(folded)
    assert_close(folded(X * 255), model(X * 255))


def run_exported(path, x):
    if path.suffix == ".onnx":
        import onnxruntime

        session = onnxruntime.InferenceSession(path)
        return session.run(None, {session.get_inputs()[0].name: x})[0]
    if path.suffix == ".tflite":
        from ai_edge_litert.interpreter import Interpreter

        run = Interpreter(str(path)).get_signature_runner()
        return next(iter(run(**dict.fromkeys(run.get_input_details(), x)).values()))
    import tensorflow as tf

    loaded = tf.saved_model.load(path)
    return loaded.serve(x)


@pytest.mark.skipif(BACKEND != "tensorflow", reason="its exporters")
@pytest.mark.parametrize("rewrite", [fold, to_stock])
@pytest.mark.parametrize(
    ("form", "file"), [("onnx", "m.onnx"), ("litert", "m.tflite"), ("tf_saved_model", "m")]
)
def test_the_result_exports_before_it_is_called(tmp_path, rewrite, form, file):
    if form == "litert" and Version(keras.__version__) < Version("3.13"):
        pytest.skip("this Keras has no LiteRT export")
    model = with_a_lambda(FusedBatchNormalization)
    rewrite(model).export(str(tmp_path / file), format=form, verbose=False)
    assert_close(run_exported(tmp_path / file, X * 255), model(X * 255), 1e-4)


def test_what_cannot_be_rewritten():
    with pytest.raises(TypeError, match="Subclassed, whose own `call`"):
        fold(subclassed())
    with pytest.raises(ValueError, match="built"):
        fold(keras.Sequential([layers.Dense(2), Norm()]))
