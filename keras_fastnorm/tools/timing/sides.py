"""Switches one live model between stock Keras and our patches, to time both.

A copy would need a config for each custom layer, and twice the memory. All our patches are entries
in the objects' `vars`, so a side is a set of such entries.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import keras

from keras_fastnorm import layers
from keras_fastnorm.compat import keras_api, trainer_api
from keras_fastnorm.patching import held_optimizers, traces, undo_log
from keras_fastnorm.patching.convert import convert, owners_in
from keras_fastnorm.patching.optimizer import fuse

T = TypeVar("T")
_Entries = list[dict[str, Any]]


class Side:
    """One side's patches and traces. They are on the model only during `run`."""

    def __init__(self, owners: list[Any]) -> None:
        self._owners = owners
        self._entries: _Entries = [{} for _ in owners]

    def take(self) -> None:
        self._entries = [undo_log.take(x) | trainer_api.take_steps(x) for x in self._owners]

    def put(self) -> None:
        for owner, entries in zip(self._owners, self._entries, strict=True):
            vars(owner).update(entries)

    def run(self, work: Callable[[], T]) -> T:
        self.put()
        try:
            return work()
        finally:
            self.take()


@contextlib.contextmanager
def of(model: keras.Model) -> Iterator[dict[str, Side]]:
    """Yields the stock and the fused side. The model's own patches and traces return afterwards."""
    owners = owners_in(model)
    users, stock, fused = (Side(owners) for _ in range(3))
    users.take()
    try:
        stock.run(lambda: _make_stock(model))
        fused.run(lambda: _make_fused(model))
        with traces.unshared(model):
            yield {"stock": stock, "fused": fused}
    finally:
        users.put()


def _make_stock(model: keras.Model) -> None:
    for layer in keras_api.all_layers(model):
        layers.unfuse(layer)


def _make_fused(model: keras.Model) -> None:
    convert(model)
    for optimizer in held_optimizers.by_name(model).values():
        fuse(optimizer, lasting=False)
