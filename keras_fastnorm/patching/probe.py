"""A small model with one of everything that `convert` replaces, for `trust` to compare."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers


def run(prepare: Callable[[keras.Model], object]) -> list[Any]:
    """Its weights after a training step, and its output then. It draws no random numbers."""
    image = keras.Input((4, 4, 16))
    x = layers.DepthwiseConv2D(3, depthwise_initializer="zeros")(layers.ZeroPadding2D()(image))
    activations = layers.ReLU(), layers.ReLU(1.0), layers.LeakyReLU(), layers.Activation("silu")
    for activation in (*activations, layers.Activation("hard_silu")):
        x = activation(layers.Add()([layers.BatchNormalization(-1, 0.5, 0.1)(x), image]))
    zeros, same = {"kernel_initializer": "zeros"}, {"padding": "same"}
    x = keras.Sequential([layers.BatchNormalization(), layers.Dropout(0.0)])(x)
    x = layers.Multiply()([x, layers.GlobalAveragePooling2D()(x)])
    x = layers.Conv2DTranspose(16, 3, 2, **same, **zeros)(layers.GroupNormalization(4)(x))
    x = layers.Dense(16, "gelu", **zeros)(layers.LayerNormalization()(x))
    x = layers.EinsumDense("abcd,de->abce", (8, 8, 16), **zeros)(layers.RMSNormalization()(x))
    x = layers.AveragePooling2D(3, 1, **same)(layers.MaxPooling2D(3, 2, **same)(x))
    separable = {"depthwise_initializer": "zeros", "pointwise_initializer": "zeros"}
    x = layers.Reshape((16, 16))(layers.SeparableConv2D(16, 3, **same, **separable)(x))
    x = layers.Reshape((4, 4, 16))(layers.Conv1D(16, 2, padding="causal", **zeros)(x))
    model = keras.Model(image, layers.Conv2D(16, 3, 2, **same, **zeros)(x))
    for index, weight in enumerate(model.trainable_weights):
        weight.assign(_waves(weight.shape, index) / (1 if len(weight.shape) == 1 else 8))
    prepare(model)
    eager = keras.backend.backend() != "jax"  # whichever starts sooner
    model.compile(keras.optimizers.SGD(0.01), "mse", run_eagerly=eager)
    batch = _waves((2, 4, 4, 16), 0.5)
    model.train_on_batch(batch, np.ones((2, 2, 2, 16), "float32"))
    return [*model.weights, model.predict_on_batch(batch)]


def _waves(shape: Any, phase: float) -> np.ndarray:
    return np.sin(np.arange(np.prod(shape)) ** 1.5 + phase + 1).reshape(shape).astype("float32")
