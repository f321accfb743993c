"""The precision that a step runs our graphs in. It holds on one thread, and in one trace."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from keras_fastnorm.backends import BACKEND

_local = threading.local()


@dataclass
class Autocast:
    dtype: str
    scale: Any  # the loss scale as a scalar tensor, or None
    is_pinned: Callable[[Any], bool]  # whether a user gave a layer a dtype
    trace: Any = None
    has_cast: bool = False  # whether any node has run in it
    # Whether the layer being called as stock was given only tensors that are not raw.
    is_deep: bool = False
    _deep: dict[int, Any] = field(default_factory=dict)

    def note_deep(self, tensor: Any) -> None:
        """Notes that a tensor has been through a layer with weights."""
        self._deep[id(tensor)] = weakref.ref(tensor)

    def is_raw(self, tensor: Any) -> bool:
        noted = self._deep.get(id(tensor))
        return not self.is_deep and (noted is None or noted() is not tensor)


@contextlib.contextmanager
def scope(autocast: Autocast | None) -> Iterator[None]:
    before = getattr(_local, "autocast", None)
    if autocast is not None:
        autocast.trace = BACKEND.trace()
    _local.autocast = autocast
    try:
        yield
    finally:
        _local.autocast = before


def current() -> Autocast | None:
    """None in a user's function that is traced by itself, since its trace outlives the step."""
    found: Autocast | None = getattr(_local, "autocast", None)
    return found if found is not None and found.trace is BACKEND.trace() else None
