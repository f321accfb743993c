"""Tells in a few calls that nothing about some layers has changed."""

import operator
from collections.abc import Sequence
from itertools import chain
from typing import Any

import keras

from keras_fastnorm.backends import BACKEND
from keras_fastnorm.compat import keras_api

_METHODS = ("call", "__call__", "kernel", *keras_api.HELPERS)


class Fingerprint:
    """Of their attributes, their classes' methods, and what watches all layers.

    It may differ though nothing that matters has changed.

    Attributes:
        memo: For what was worked out from the layers, as they were when it was taken.
    """

    def __init__(self, operations: Sequence[Any]) -> None:
        self._operations = operations
        names = [[name for name in _METHODS if hasattr(type(x), name)] for x in operations]
        self._readers = [operator.attrgetter("__mro__", *own) for own in names]
        self.take()

    def take(self) -> None:
        # Only these can change their dtype without being replaced.
        layers = (x for x in self._operations if isinstance(x, keras.Layer))
        self._layers = [x for x in layers if type(x.dtype_policy) is not keras.DTypePolicy]
        # These stay live, so that they show a hook that is added to one of a layer's dicts.
        views: list[Any] = [vars(x).values() for x in self._operations]
        attributes = list(chain(*views))
        views += [x.values() for x in attributes if isinstance(x, dict)]
        views += [x for x in attributes if isinstance(x, list)]
        # One attribute, so that another thread sees all of it or none.
        self._taken = views, list(chain(*views)), self._others()
        self.memo: dict[Any, Any] = {}

    def matches(self) -> bool:
        views, values, others = self._taken
        now = list(chain(*views))
        # By identity: a variable may equal the number that it replaced, and tensors can't be asked.
        same = len(now) == len(values) and all(map(operator.is_, now, values))
        return same and self._others() == others

    def _others(self) -> tuple[Any, ...]:
        methods = [read(type(x)) for read, x in zip(self._readers, self._operations, strict=True)]
        dtypes = [layer.compute_dtype for layer in self._layers]
        return methods, dtypes, BACKEND.are_all_hooked(), keras.distribution.distribution()
