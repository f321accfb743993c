"""Replaces methods on one object, never on its class, so that it still saves as it did."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from keras_fastnorm.compat import keras_api

_MARK = "_keras_fastnorm_patch"


def install(owner: object, name: str, function: Callable[..., Any]) -> None:
    # Through `vars`, so that Keras neither tracks nor saves it.
    patch = functools.update_wrapper(function, getattr(owner, name), updated=())
    setattr(patch, _MARK, True)
    vars(owner)[name] = keras_api.no_autograph(patch)


def installed(owner: object, name: str) -> bool:
    return hasattr(vars(owner).get(name), _MARK)


def foreign(owner: object, name: str) -> bool:
    """Whether someone else has replaced this method on the object."""
    return name in vars(owner) and not installed(owner, name)


def stock(owner: object, name: str) -> Any:
    """The class's method, whatever the object has in its place."""
    return getattr(type(owner), name).__get__(owner)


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


def remove_all(owner: object) -> bool:
    """Returns whether there were any."""
    names = [name for name, value in vars(owner).items() if _is_patch(value)]
    for name in names:
        del vars(owner)[name]
    return bool(names)


def _is_patch(value: object) -> bool:
    return callable(value) and _MARK in getattr(value, "__dict__", ())


def before_each_call(layer: Any, key: str, action: Callable[[], None]) -> None:
    """Runs `action` in each call of a layer, once it is built. A key holds one action."""
    name = keras_api.BUILD_IF_NEEDED
    if not installed(layer, name):
        actions: dict[str, Callable[[], None]] = {}

        def build(*args: Any, **kwargs: Any) -> None:
            stock(layer, name)(*args, **kwargs)
            for waiting in list(actions.values()):
                waiting()

        build.actions = actions  # type: ignore[attr-defined]
        install(layer, name, build)
    vars(layer)[name].actions[key] = action


def when_built(layer: Any, key: str, action: Callable[[], object]) -> None:
    """Runs `action` now, or else once, when the layer's first call has built it."""
    if layer.built:
        action()
        return

    def once() -> None:
        del vars(layer)[keras_api.BUILD_IF_NEEDED].actions[key]
        action()

    before_each_call(layer, key, once)
