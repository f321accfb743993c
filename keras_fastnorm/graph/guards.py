"""Whether a layer may be bypassed, and whether what was read from it still holds."""

import operator
from itertools import chain
from typing import Any

import keras

from keras_fastnorm.backends import BACKEND
from keras_fastnorm.compat import graph_api, hub_api, keras_api, recurrent_api
from keras_fastnorm.patching import undo_log

_METHODS = ("call", "__call__", "kernel", *keras_api.HELPERS)


def alteration(layer: keras.Layer) -> str:
    """Names an overridden method that may change what a stock layer computes; or returns ""."""
    for name in ("call", *keras_api.HELPERS, *recurrent_api.HELPERS):
        method = getattr(type(layer), name, None)
        if method and (not keras_api.is_stock(method) or (name != "call" and name in vars(layer))):
            return f"has its own `{name}`"
    return ""


def watcher(layer: keras.Layer) -> str:
    """Why the layer's `__call__` can't be skipped, such as "has a hook"; or ""."""
    is_stock = keras_api.is_stock(call := type(layer).__call__) or hub_api.is_input_check(call)
    if undo_log.is_foreign(layer, "call") or not is_stock:
        return "has had its `call` wrapped or replaced"
    return "has a hook" if BACKEND.is_hooked(layer) else graph_api.observer(layer)


def watcher_of_all() -> str:
    if isinstance(keras.distribution.distribution(), keras.distribution.ModelParallel):
        return "may have a layout for its output"
    return BACKEND.watcher_of_all()


class Guard:
    """A cheap check that a layer's attributes and its class's methods have not changed.

    It may fail though nothing that matters has changed.

    Attributes:
        memo: A cache of what was read from the layer, valid while the guard holds.
    """

    def __init__(self, layer: keras.Layer) -> None:
        self.layer, self.memo = layer, dict[Any, Any]()
        self.altered = alteration(layer)
        self.watched = watcher(layer) or self.altered
        self.passes_masks = keras_api.only_passes_masks(layer)
        names = [name for name in _METHODS if hasattr(type(layer), name)]
        self._methods_of = operator.attrgetter("__mro__", *names)
        self._methods = self._methods_of(type(layer))
        # These are live views, so they show a hook that is later added to one of the layer's dicts.
        attributes = vars(layer).values()
        self._views = [attributes, *(x.values() for x in attributes if isinstance(x, dict))]
        self._views += [x for x in attributes if isinstance(x, list)]
        # Another kind of policy can change its dtype without being replaced.
        is_fixed = type(layer.dtype_policy) is keras.DTypePolicy
        self._values = [*chain(*self._views), _END] if is_fixed else [None]

    def holds(self, layer: keras.Layer) -> bool:
        # By identity: a variable may equal the number it replaced, and tensors have no plain `==`.
        same = False not in map(operator.is_, chain(*self._views, (_END,)), self._values)
        return same and layer is self.layer and self._methods_of(type(layer)) == self._methods


_END = object()  # so that lists of different lengths differ


class Unguarded:
    """Stands in for a fresh `Guard` under torch.compile, which has guards of its own."""

    def __init__(self, layer: keras.Layer) -> None:
        self.layer, self.altered = layer, alteration(layer)
        self.watched = watcher(layer) or self.altered
        self.passes_masks = False
        self.memo: dict[Any, Any] = {}
