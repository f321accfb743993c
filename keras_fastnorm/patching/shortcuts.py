"""Keras' own training step, with quicker walks through the model's layers.

An eager step lists all weights and metrics three times, and all layers and losses besides. Nothing
is cached here, so nothing can go stale.
"""

import functools
from typing import Any

import keras

from keras_fastnorm.backends import BACKEND
from keras_fastnorm.compat import keras_api, walks
from keras_fastnorm.patching import undo_log


def install(model: keras.Model) -> bool:
    """Returns whether anything changed."""
    if BACKEND.clear_gradients is None:
        return False
    hooks = {
        **{name: functools.partial(_on_a_view, name) for name in walks.LISTING},
        walks.CLEAR_LOSSES: walks.clear_losses,
        walks.FLATTEN: walks.flatten,
        "zero_grad": _zero_grad,
    }
    # An overridden method may rely on what the shortcuts skip, so it is left alone.
    stock = {name: hook for name, hook in hooks.items() if keras_api.is_inherited(model, name)}
    return any([undo_log.patch(model, n, _eagerly(model, n, hook)) for n, hook in stock.items()])


def _eagerly(model: keras.Model, name: str, hook: Any) -> Any:
    original = getattr(keras.Model, name)

    def method(*args: Any, **kwargs: Any) -> Any:
        if BACKEND.is_compiling() or getattr(type(model), name) is not original:
            return undo_log.stock(model, name)(*args, **kwargs)
        return hook(model, *args, **kwargs)

    return method


class _View:
    """A proxy for a model, passed as `self` to its methods, with faster listing properties."""

    def __init__(self, model: keras.Model, **replaced: Any) -> None:
        vars(self).update(replaced, _model=model)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._model, name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._model(*args, **kwargs)

    @property
    def trainable_weights(self) -> list[keras.Variable]:
        return walks.trainable_weights(self._model)

    @property
    def metrics(self) -> Any:
        return self._listed("metrics", walks.with_metrics)

    @property
    def losses(self) -> Any:
        return self._listed("losses", walks.with_losses)

    def _listed(self, name: str, wanted: Any) -> Any:
        """Evaluates Keras' own property `name` over only the layers that `wanted` keeps."""
        model = self._model
        if not (
            keras_api.is_inherited(model, name) and keras_api.is_inherited(model, walks.FLATTEN)
        ):
            return getattr(model, name)
        shown = {walks.FLATTEN: lambda **options: wanted(walks.flatten(model, **options))}
        return getattr(keras.Model, name).fget(_View(model, **shown))


def _on_a_view(name: str, model: keras.Model, *args: Any, **kwargs: Any) -> Any:
    return getattr(type(model), name)(_View(model), *args, **kwargs)


def _zero_grad(model: keras.Model, set_to_none: bool = True) -> None:
    if set_to_none and BACKEND.clear_gradients and walks.has_parameters(model):
        BACKEND.clear_gradients(model)
    else:
        undo_log.stock(model, "zero_grad")(set_to_none)
