"""What users do to TensorFlow's graphs around a converted model works as in stock."""

import keras
import pytest
import tensorflow as tf
from keras import layers
from models import Norm, conv, twins
from support import LOSS, assert_close, images, norm_rows, normal, route_of

from keras_fastnorm import FastNormCallback, convert

X = normal((3, 4, 4, 4))
ANY_BATCH = [tf.TensorSpec((None, *X.shape[1:]))]
pytestmark = pytest.mark.usefixtures("native_for_any_shape")


class Saliency(layers.Layer):
    def __init__(self, uses):
        super().__init__()
        self.norm, self.relu, self.uses = Norm(), layers.ReLU(), uses
        self.norm.build(X.shape)
        self.built = True

    def call(self, x):
        normalized = self.norm(x, training=True)
        y = self.relu(normalized)
        y = y * normalized if self.uses == 2 else y * x
        return tf.gradients(y, normalized)[0]


@pytest.mark.parametrize("uses", [1, 2])
def test_tf_gradients_of_a_norms_output(uses):
    model, stock = twins(lambda: Saliency(uses))
    assert_close(*(tf.function(m, ANY_BATCH)(X) for m in (convert(model), stock)))
    assert route_of(model.norm) == "native"


@tf.RegisterGradient("GuidedRelu")
def guided(op, gradient):
    return tf.nn.relu(gradient) * tf.cast(op.outputs[0] > 0, gradient.dtype)


def unit():
    stack = conv(), Norm(), layers.ReLU(), layers.Conv2D(4, 1, activation="relu")
    return keras.Sequential([keras.Input(X.shape[1:]), *stack])


@pytest.mark.parametrize("training", [True, False])
def test_guided_backpropagation(training):
    def saliency(model, overrides):
        @tf.function
        def run(x):
            with tf.compat.v1.get_default_graph().gradient_override_map(overrides):
                y = model(x, training=training)
            return tf.gradients(y * normal(X.shape, 1), x)[0]

        return run(X)

    model, stock = twins(unit)
    plain = saliency(keras.models.clone_model(stock), {})
    ours, expected = (saliency(m, {"Relu": "GuidedRelu"}) for m in (convert(model), stock))
    assert_close(ours, expected)
    assert tf.reduce_max(abs(expected - plain)) > 0.01
    assert "a gradient is overridden" in norm_rows(model)[0].reason


@pytest.mark.parametrize("norm", [Norm, layers.LayerNormalization])
def test_an_add_of_one_sample_to_a_batch_of_unknown_size(norm, route):
    def make():
        x = keras.Input(X.shape[1:])
        return keras.Model(x, layers.Add()([norm()(conv()(x)), layers.Lambda(lambda x: x[:1])(x)]))

    def run(model):
        @tf.function(input_signature=ANY_BATCH)
        def step(x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = model(x, training=True)
                loss = tf.reduce_sum(tf.sin(y))
            return y, tape.gradient(loss, [x, *model.trainable_weights])

        return step(X)

    model, stock = twins(make)
    assert_close(run(convert(model)), run(stock), 2e-5)


class Traced(keras.Model):
    def __init__(self):
        super().__init__()
        self.body = keras.Sequential([conv(), Norm(), layers.ReLU(), layers.GlobalMaxPooling2D()])
        self.body.build((None, 8, 8, 3))
        self.built = True

    @tf.function
    def call(self, x, training=False):
        return self.body(x, training=training)


def test_a_call_that_is_a_tf_function_trains_under_xla_after_a_fit_without_it():
    model, stock = twins(Traced)
    for jit_compile, route in ((False, "native"), (True, "portable")):
        for each, callbacks in ((model, [FastNormCallback()]), (stock, [])):
            each.compile("sgd", LOSS, jit_compile=jit_compile)
            each.fit(*images(), shuffle=False, verbose=0, callbacks=callbacks)
        assert_close(model.get_weights(), stock.get_weights())
        assert route_of(model.body.layers[1]) == route
