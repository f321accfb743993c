"""One record for each object that we changed: its patches, how to undo them, how it last ran.

Methods are replaced on one object, never on its class, so that it still saves as it did. The
record lies in the object's `vars`, where Keras neither tracks nor saves it, and dies with it.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from keras_fastnorm.compat import keras_api
from keras_fastnorm.ops.kernels import Route

_RECORD = "_keras_fastnorm"


class _Change(NamedTuple):
    undo: Callable[[], object]
    lasting: bool  # the user asked for it explicitly, so `revert` leaves it
    patch: Any = None


@dataclass(eq=False)
class Record:
    changes: dict[str, _Change] = field(default_factory=dict)
    memory: dict[str, Any] = field(default_factory=dict)
    guard: Any = None  # a layer's `Guard`, with its cached readings
    # How it last ran: a route; or a program's run, and which of its calls this was.
    last: Route | tuple[Any, int] | None = None


_EMPTY = Record()


def _peek(owner: object) -> Record:
    own = owner.__dict__
    return own[_RECORD] if _RECORD in own else _EMPTY  # noqa: SIM401


def record_of(owner: object) -> Record:
    own = owner.__dict__
    return own[_RECORD] if _RECORD in own else own.setdefault(_RECORD, Record())


def note_change(owner: object, key: str, undo: Callable[[], object], lasting: bool = False) -> None:
    record_of(owner).changes[key] = _Change(undo, lasting)


def forget_change(owner: object, key: str) -> bool:
    """Drops a change without undoing it. Returns whether there was one."""
    return _peek(owner).changes.pop(key, None) is not None


def is_changed(owner: object, key: str) -> bool:
    """Whether the object has the change `key`. For a patch, the key is the method's name."""
    return key in _peek(owner).changes


def is_lasting(owner: object, key: str) -> bool:
    return _peek(owner).changes[key].lasting


def undo(owner: object) -> bool:
    """Undoes an object's changes, the latest first. Returns whether there were any."""
    changes = _peek(owner).changes
    keys = [key for key in reversed(changes) if not changes[key].lasting]
    for key in keys:
        changes.pop(key).undo()
    if not changes:
        vars(owner).pop(_RECORD, None)
    return bool(keys)


def take(owner: object) -> dict[str, Any]:
    """Removes our entries from an object's `vars`. Putting them back restores our changes."""
    own = vars(owner)
    names = [n for n, change in _peek(owner).changes.items() if own.get(n, own) is change.patch]
    return {name: own.pop(name) for name in (*names, _RECORD) if name in own}


def note_route(owner: object, route: Route) -> None:
    record_of(owner).last = route


def note_run(run: Any, callees: list[Any], callers: list[tuple[Any, int]]) -> None:
    for caller, index in callers:
        record_of(caller).last = run, index
    for index, callee in enumerate(callees):
        if _RECORD in getattr(callee, "__dict__", ()):
            callee.__dict__[_RECORD].last = run, index


def last(owner: object) -> Route | tuple[Any, int] | None:
    return _peek(owner).last


def memory(owner: object) -> dict[str, Any]:
    """What we worked out for an object, kept until its changes are undone."""
    return record_of(owner).memory


def patch(owner: object, name: str, function: Callable[..., Any], lasting: bool = False) -> bool:
    """Replaces a method, unless we or someone else already have. Returns whether it did."""
    if name in vars(owner) or is_changed(owner, name):
        return False
    in_force = True

    @keras_api.no_autograph
    @functools.wraps(getattr(owner, name), updated=())
    def method(*args: Any, **kwargs: Any) -> Any:
        return (function if in_force else stock(owner, name))(*args, **kwargs)

    def remove() -> None:
        # If someone has wrapped the patch, it can't be removed, so it falls through to stock.
        nonlocal in_force
        in_force = False
        if vars(owner).get(name) is method:
            del vars(owner)[name]

    vars(owner)[name] = method
    record_of(owner).changes[name] = _Change(remove, lasting, method)
    return True


def is_foreign(owner: object, name: str) -> bool:
    """Whether someone else has replaced or wrapped this method on the object."""
    if name not in vars(owner):
        return False
    change = _peek(owner).changes.get(name)
    return change is None or vars(owner)[name] is not change.patch


def stock(owner: object, name: str) -> Any:
    """The class's method, whatever the object has in its place."""
    # Not a bound method, which torch.compile looks up on the object again after a graph break.
    return functools.partial(getattr(type(owner), name), owner)


@contextlib.contextmanager
def replaced(owner: object, name: str, function: Callable[..., Any]) -> Iterator[None]:
    """Replaces a method for a while, whoever else has replaced it."""
    own = {name: vars(owner)[name]} if name in vars(owner) else {}
    vars(owner)[name] = keras_api.no_autograph(function)
    try:
        yield
    finally:
        del vars(owner)[name]
        vars(owner).update(own)


def before_each_call(layer: Any, key: str, action: Callable[[], object]) -> None:
    """Runs `action` in each call of a layer, once it is built. A key holds one action."""
    actions = memory(layer).setdefault("actions", {})

    def build(*args: Any, **kwargs: Any) -> None:
        stock(layer, keras_api.BUILD_IF_NEEDED)(*args, **kwargs)
        for waiting in list(actions.values()):
            waiting()

    patch(layer, keras_api.BUILD_IF_NEEDED, build)
    actions[key] = action


def when_built(layer: Any, key: str, action: Callable[[], object]) -> None:
    """Runs `action` now, or else once, when the layer's first call has built it."""
    if layer.built:
        action()
        return

    def once() -> None:
        del memory(layer)["actions"][key]
        action()

    before_each_call(layer, key, once)
