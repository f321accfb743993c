"""The model behind `stored/float16/`, which format 1 wrote after two epochs of the callback."""

import keras
import numpy as np
from keras import layers

DATA = np.sin(np.arange(16 * 48, dtype="float32")).reshape(16, 4, 4, 3), np.arange(16) % 2


def small_classifier(hidden=False):
    """The stored one has no `hidden` layer, and so nothing that runs in half precision now."""
    stack = [keras.Input((4, 4, 3)), layers.Conv2D(2, 3), layers.BatchNormalization()]
    stack += [layers.Conv2D(2, 1)] * hidden
    model = keras.Sequential([*stack, layers.ReLU(), layers.Flatten(), layers.Dense(2, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy")
    return model
