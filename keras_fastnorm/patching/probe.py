"""A small model with one of everything that `convert` replaces, for `trust` to compare."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers

from keras_fastnorm.graph.losses import LEAST_CLASSES


def run(prepare: Callable[[keras.Model], object]) -> list[Any]:
    """Trains the model one step, and returns its logs, weights and output. Uses no global seed."""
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
    x = layers.Dropout(0.5, seed=1)(
        layers.MultiHeadAttention(2, 4, dropout=0.5, seed=2, **zeros)(x, x, use_causal_mask=True)
    )
    recurrent = {"return_sequences": True, "recurrent_initializer": "zeros", "seed": 3, **zeros}
    x = layers.LSTM(4, dropout=0.5, go_backwards=True, **recurrent)(x, mask=x[..., 0] > 0)
    x = layers.GRU(16, recurrent_dropout=0.5, **recurrent)(x)
    x = layers.Reshape((4, 4, 16))(layers.Conv1D(16, 2, padding="causal", **zeros)(x))
    model = keras.Model(
        image, layers.Dense(LEAST_CLASSES, **zeros)(layers.Conv2D(16, 3, 2, **same, **zeros)(x))
    )
    for index, weight in enumerate(model.trainable_weights):
        weight.assign(_waves(weight.shape, index) / (1 if len(weight.shape) == 1 else 8))
    prepare(model)
    eager = keras.backend.backend() != "jax"  # whichever starts sooner
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.01), loss, metrics=["accuracy"], run_eagerly=eager)
    batch = _waves((2, 4, 4, 16), 0.5)
    logs = model.train_on_batch(batch, np.arange(8).reshape(2, 2, 2))
    return [*logs, *model.weights, model.predict_on_batch(batch)]


def _waves(shape: Any, phase: float) -> np.ndarray:
    return np.sin(np.arange(np.prod(shape)) ** 1.5 + phase + 1).reshape(shape).astype("float32")
