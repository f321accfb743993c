"""One call of a model for one set of input shapes, as steps that can be run again."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_fastnorm.backends import BACKEND
from keras_fastnorm.compat import keras_api
from keras_fastnorm.ops.tensors import dtype_of, is_dense

# One call's values by slot index: NumPy arrays, or the framework's tensors.
Slots = dict[int, Any]


class Slot(NamedTuple):
    """A tensor that changes from call to call. Its views have the same index."""

    index: int  # type: ignore[assignment]
    shape: tuple[int, ...]
    dtype: str

    def array(self, slots: Slots) -> np.ndarray:
        found = slots[self.index]
        found = found if type(found) is np.ndarray else keras.ops.convert_to_numpy(found)
        return np.asarray(found, self.dtype, "C").reshape(self.shape)

    def tensor(self, slots: Slots) -> Any:
        found = slots[self.index]
        if type(found) is np.ndarray or tuple(found.shape) != self.shape:
            return keras.ops.convert_to_tensor(self.array(slots), self.dtype)
        return found


class Operand(NamedTuple):
    """A tensor among a call's arguments, with its Keras mask."""

    slot: Slot
    mask: Any = None  # a slot, a constant tensor or None

    def tensor(self, slots: Slots) -> Any:
        x = self.slot.tensor(slots)
        mask = self.mask.tensor(slots) if type(self.mask) is Slot else self.mask
        if mask is not None or keras_api.get_mask(x) is not None:
            keras_api.set_mask(x, mask)
        return x


class OtherShape(Exception):
    """A result's shape has turned out to depend on the input's values."""


def as_array(constant: Any) -> np.ndarray:
    """A constant as an array. float32 is not copied, so a weight has one address in all plans."""
    (tensor,) = keras_api.tensors_of([constant])
    if keras.backend.standardize_dtype(tensor.dtype) != "float32":
        return np.asarray(keras.ops.convert_to_numpy(tensor), order="C")
    return np.asarray(tensor.detach() if hasattr(tensor, "detach") else tensor, order="C")


def with_masks(result: Any) -> list[Any]:
    """A result's tensors, and then their masks."""
    tensors = [y for y in keras.tree.flatten(result) if y is not None]
    return tensors + [mask for mask in map(keras_api.get_mask, tensors) if mask is not None]


def type_of(tensor: Any) -> tuple[tuple[int, ...], str] | None:
    """A tensor's shape and dtype, or None unless it is dense and numeric."""
    is_plain = keras.ops.is_tensor(tensor) and is_dense(tensor) and dtype_of(tensor) != "string"
    return (tuple(tensor.shape), dtype_of(tensor)) if is_plain else None


class FrameworkCall(NamedTuple):
    function: Callable[..., Any]
    name: str
    arguments: list[Any]  # flat, with an `Operand` for each tensor that changes
    pack: Callable[[list[Any]], Any]  # turns the flat arguments into (args, kwargs)
    outputs: Sequence[Slot]  # as `with_masks` lists them
    lock: "threading.RLock"  # neither Keras nor a user's layer expects several threads

    @property
    def inputs(self) -> list[Slot]:
        operands = [x for x in self.arguments if type(x) is Operand]
        return [slot for operand in operands for slot in operand if type(slot) is Slot]

    def run(self, slots: Slots) -> None:
        with self.lock, BACKEND.no_gradients():
            given = [x.tensor(slots) if type(x) is Operand else x for x in self.arguments]
            args, kwargs = self.pack(given)
            found = with_masks(self.function(*args, **kwargs))
        if list(map(type_of, found[: len(self.outputs)])) != [y[1:] for y in self.outputs]:
            raise OtherShape
        slots.update(zip([y.index for y in self.outputs], found, strict=False))


class Plan:
    """The steps of one call of a model. Any number of threads may run a plan at once."""

    def __init__(self, steps: Sequence[Any], outputs: list[Any], structure: Any) -> None:
        """The inputs are the first slots. Each of `outputs` is a slot or a constant array."""
        self.steps, self._outputs, self._structure = steps, outputs, structure
        last_use = {x.index: place for place, step in enumerate(steps) for x in step.inputs}
        kept = {y.index for y in outputs if type(y) is Slot}
        self._expired: list[list[int]] = [[] for _ in steps]
        for index in last_use.keys() - kept:
            self._expired[last_use[index]].append(index)

    def run(self, arrays: list[np.ndarray]) -> Any:
        slots = dict(enumerate(arrays))
        for step, expired in zip(self.steps, self._expired, strict=True):
            step.run(slots)
            for index in expired:
                del slots[index]
        return self.results(slots)

    def results(self, slots: Slots) -> Any:
        """The outputs, as copies, since one may alias an input, a constant or another output."""
        found = [np.array(y.array(slots) if type(y) is Slot else y) for y in self._outputs]
        if self._structure == 0:
            return found[0]
        return keras.tree.pack_sequence_as(self._structure, found)
