"""All code that imports a framework. Only the folder of Keras' active backend is loaded."""

import importlib

import keras

from keras_fastnorm.backends.base import Backend

_name = keras.backend.backend()
_known = _name in ("tensorflow", "jax", "torch")
BACKEND: Backend = importlib.import_module(f"{__name__}.{_name}").BACKEND if _known else Backend()
