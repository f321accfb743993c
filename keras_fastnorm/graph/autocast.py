"""The scope that sets the precision of our graphs. It is local to one thread and one trace."""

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
    has_cast: bool = False  # whether any node has run in `dtype`
    # Whether the stock call in progress has no raw inputs. A tensor is "raw" until it has been
    # through a layer with weights, and "deep" after. Raw tensors are never cast down.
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
    """The active scope. None in a user's nested trace, which would outlive the step."""
    found: Autocast | None = getattr(_local, "autocast", None)
    return found if found is not None and found.trace is BACKEND.trace() else None
