"""Makes Keras trace a changed model's steps again, where that changes nothing else."""

import contextlib
import functools
from typing import Any

import keras

from keras_fastnorm.backends import BACKEND
from keras_fastnorm.compat import keras_api, optimizer_api
from keras_fastnorm.patching import undo_log


def forget(model: keras.Layer) -> None:
    """Drops the traced steps of the model and nested ones, unless that changes what they train."""
    for each in _models(model):
        each.test_function = each.predict_function = None
        if _trains_other_weights(each):
            undo_log.memory(each)["kept step"] = each.train_function
        else:
            each.train_function = None


def unshared(model: keras.Model) -> contextlib.AbstractContextManager[None]:
    """A context in which a new train step is traced afresh. JAX would reuse a live step's trace."""
    make = model.make_train_function

    def make_anew(*args: Any, **kwargs: Any) -> Any:
        with undo_log.replaced(model, "train_step", functools.partial(model.train_step)):
            return make(*args, **kwargs)

    return undo_log.replaced(model, "make_train_function", make_anew)


def notes(model: keras.Layer) -> list[str]:
    return [
        f"{each.name} keeps the step that it traced while other weights were trainable; "
        "compile it again for a faster one."
        for each in _models(model)
        if _trains_other_weights(each)
        and undo_log.memory(each).get("kept step") is each.train_function
    ]


def _models(model: keras.Layer) -> list[keras.Model]:
    return [layer for layer in keras_api.all_layers(model) if isinstance(layer, keras.Model)]


def _trains_other_weights(model: keras.Model) -> bool:
    """Whether the traced step trains other weights than are trainable now, as GANs intend."""
    optimizer = optimizer_api.optimizer_of(model)
    if not BACKEND.keeps_traces or optimizer is None or model.train_function is None:
        return False
    trained = {id(variable) for variable in optimizer_api.built_variables(optimizer)}
    differs = trained != {id(variable) for variable in model.trainable_variables}
    return bool(optimizer.built and differs and not model.run_eagerly)
