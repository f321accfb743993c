"""Runs a user's `call`, as `rewriting` has rewritten it, with its calls going to a capture."""

import math
import operator
import sys
import types
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from keras_fastnorm.backends import BACKEND
from keras_fastnorm.compat import attention_api, keras_api
from keras_fastnorm.graph import rewriting
from keras_fastnorm.graph.recorder import Lazy
from keras_fastnorm.ops.attention import causal_mask
from keras_fastnorm.ops.tensors import known

if TYPE_CHECKING:
    from keras_fastnorm.graph.capture import Capture

# Functions with no side effects. They need no flush, unless they are given a lazy result.
_PURE = frozenset(
    map(
        id,
        (
            *(abs, bool, enumerate, float, int, isinstance, len, max, min, range, reversed, round),
            *(list, tuple, zip, math.ceil, math.floor, math.prod, math.sqrt, np.sqrt, type),
            keras.backend.standardize_dtype,
        ),
    )
)
# The pure functions that read no tensor's values.
_BLIND = frozenset(map(id, (isinstance, len, type)))
_LIBRARIES = {
    *("keras", "keras_fastnorm", "tensorflow", "jax", "torch", "numpy", "scipy", "flax"),
    *sys.stdlib_module_names,
}
_CONTAINERS = (list, tuple, dict)
_FACTS = ("shape", "dtype")  # the attributes that are known before a tensor is computed


def why_not_captured(layer: keras.Layer) -> str:
    """Why the layer's `call` can't be captured, as a phrase to follow "its `call`"; or ""."""
    function = type(layer).call
    if not isinstance(function, types.FunctionType):
        return "is not a plain function"
    if not _is_followed(function) or not keras_api.derives_from_a_base(
        type(layer), attention_api.FOLLOWED
    ):
        return "is Keras' own, or that of a subclass of one of its layers"
    code = rewriting.rewritten(function.__code__, function.__code__.co_filename)
    return code if isinstance(code, str) else ""


def call(capture: "Capture", function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Calls the rewritten form of a user's function. Its arguments and result may be lazy."""
    own = function.__code__
    code = rewriting.rewritten(own, own.co_filename)
    if isinstance(code, str):
        return capture.call_stock(function, args, kwargs)
    cells = dict(zip(own.co_freevars, function.__closure__ or (), strict=True))
    cells[rewriting.RUNTIME] = types.CellType(Runtime(capture))
    closure = tuple([cells[name] for name in code.co_freevars])
    new = types.FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    new.__kwdefaults__ = function.__kwdefaults__
    return new(*args, **kwargs)


def running_line() -> tuple[str, int]:
    """The file and the line that the innermost rewritten function is at."""
    frame = sys._getframe()
    while frame.f_back and rewriting.RUNTIME not in frame.f_code.co_freevars:
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def _is_followed(function: Any) -> bool:
    is_users = function.__globals__.get("__name__", "").partition(".")[0] not in _LIBRARIES
    return is_users or function in attention_api.FOLLOWED_METHODS


def _is_tensor(x: Any) -> bool:
    return isinstance(x, Lazy | keras.Variable | keras.KerasTensor) or keras.ops.is_tensor(x)


class _Index:
    def __getitem__(self, index: Any) -> Any:
        return index


class Runtime:
    """What rewritten code calls."""

    index = _Index

    def __init__(self, capture: "Capture") -> None:
        self._capture, self.real = capture, capture.shown

    def flush(self) -> None:
        """Runs the pending calls, before code that is not recorded."""
        self._capture.call_stock(tuple, (), {})

    def call(self, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        capture = self._capture
        if isinstance(callee, keras.Layer):
            return capture.call(callee, args, kwargs)
        if id(callee) in _PURE:
            real = capture.real if id(callee) in _BLIND else self.real
            return callee(*real(args), **real(kwargs))
        x = self._known(args[0], True) if callee is keras.ops.shape and len(args) == 1 else None
        if x is not None:
            return x.shape if isinstance(x.shape, tuple) else tuple(x.shape)
        is_bound = isinstance(callee, types.MethodType)
        function, given = (
            (callee.__func__, (callee.__self__, *args)) if is_bound else (callee, args)
        )
        if not isinstance(function, types.FunctionType):
            return capture.call(callee, args, kwargs)
        if function in (keras_api.get_mask, keras_api.set_mask) and not kwargs:
            return self._on_mask(function, *args)
        if function in attention_api.CAUSAL_MASKS and len(args) == 2 and all(map(_is_tensor, args)):
            return capture.call(causal_mask, args, {})
        inputs = (*given, *kwargs.values())
        if _is_followed(function) and any(
            _is_tensor(x) or isinstance(x, keras.Layer) for x in inputs
        ):
            return call(capture, function, given, kwargs)
        return capture.call(attention_api.AS_OPS.get(id(callee), callee), args, kwargs)

    def _on_mask(self, function: Any, x: Any, *mask: Any) -> Any:
        """Gets or sets a tensor's Keras mask."""
        if not self._capture.is_pending(x):
            own = keras_api.get_mask(self._capture.real(x))
            is_reading = not mask or (mask[0] is None and own is None)
            return own if is_reading else self._capture.call_stock(function, (x, *mask), {})
        if not mask:
            return x.mask
        (x.mask,) = mask
        return None

    @staticmethod
    def released(value: Any) -> Any:
        """Drops a lazy result after its variable's last use, so that a pass may fuse it away."""
        return None if type(value) is Lazy else value

    def operate(self, name: str, *operands: Any) -> Any:
        function = getattr(operator, name)
        if name == "getitem" and type(operands[0]) in _CONTAINERS:
            return function(*operands)
        if any(map(_is_tensor, operands)):
            return self._capture.call(function, operands, {})
        return function(*self.real(operands))

    def update(self, name: str, target: Any, other: Any) -> Any:
        """`target += other`, and the like."""
        capture, in_place = self._capture, getattr(operator, f"i{name.rstrip('_')}")
        if type(target) in (int, float, str, tuple):
            return in_place(self.real(target), self.real(other))
        if type(target) is Lazy and not BACKEND.changes_in_place:
            return self.operate(name, target, other)
        return capture.call_in_place(getattr(operator, name), in_place, target, other)

    def holder(self, value: Any, name: str) -> Any:
        """The object to read attribute `name` from: `value` made real, or a stand-in for it."""
        found = self._known(value, False) if name in _FACTS else None
        if found is not None:
            return found
        # A property of a user's is code that may look at anything.
        kind = getattr(type(value), name, None)
        is_users = type(kind) is property and not keras_api.is_stock(kind.fget)
        if name == "losses" or (is_users and not (name in _FACTS and _is_tensor(value))):
            self.flush()
        return self._capture.real(value) if name in (*_FACTS, "ndim") else self.real(value)

    def unpacked(self, value: Any) -> Any:
        return value if type(value) in (list, tuple) else self.real(value)

    def stored(self, value: Any) -> Any:
        return self._capture.call_stock(lambda x: x, (value,), {})

    def _known(self, x: Any, whole: bool) -> Any:
        """A stand-in with a pending result's shape and dtype, or None. `whole` needs all sizes."""
        if type(x) is not Lazy or x.tensor is not None:
            return None
        shape = known(x.type[0])
        return None if whole and None in shape else BACKEND.stand_in(shape, x.type[1])
