"""Launches of our kernels that follow one another, as one native call with planned buffers."""

import bisect
import collections
import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_fastnorm.native import sequences
from keras_fastnorm.native.sequences import Place
from keras_fastnorm.ops.base import PROLOGUE_INPUTS, Launch
from keras_fastnorm.serving.plan import Slot, Slots

_LINE = 64  # bytes


class Planned(NamedTuple):
    launch: Launch  # its tensors are slots and constant arrays
    outputs: Sequence[Slot]

    @property
    def inputs(self) -> list[Slot]:
        return [x for x in self.launch.tensors if type(x) is Slot]


class Memory:
    """What all plans of one predictor share: an arena for each caller, and the packed weights."""

    def __init__(self) -> None:
        self.arenas = collections.deque[np.ndarray]()  # those not in use
        self._panels = weakref.WeakValueDictionary[Any, sequences.Panels]()

    def arena(self, size: int) -> np.ndarray:
        try:
            found = self.arenas.pop()
        except IndexError:
            found = None
        return found if found is not None and found.size >= size else np.empty(size, np.uint8)

    def panels(self, weights: np.ndarray) -> sequences.Panels:
        """The packed form of `weights`, shared for as long as any plan holds it."""
        key = weights.ctypes.data, weights.shape
        return self._panels.setdefault(key, sequences.Panels(weights))


class Stretch:
    def __init__(self, launches: Sequence[Planned], wanted: set[int], memory: Memory) -> None:
        """`wanted` are the slots that are read afterwards. They get fresh arrays in each call."""
        made = {y.index: y for each in launches for y in each.outputs}
        self.inputs = list(
            {x.index: x for each in launches for x in each.inputs if x.index not in made}.values()
        )
        self.outputs = [y for y in made.values() if y.index in wanted]
        offsets, self._size = plan_buffers(launches, made.keys() - wanted)
        places = {index: Place(0, offset) for index, offset in offsets.items()}
        places |= {x.index: Place(n, 0) for n, x in enumerate([*self.inputs, *self.outputs], 1)}

        def located(x: Any) -> sequences.Tensor:
            place = places[x.index] if type(x) is Slot else Place(-1, x.ctypes.data)
            return place, x.shape, str(x.dtype)

        def panels(launch: Launch) -> sequences.Panels | None:
            weights = launch.inputs[PROLOGUE_INPUTS] if launch.name == "conv" else None
            return memory.panels(weights) if type(weights) is np.ndarray else None

        self.launches, self._memory = launches, memory  # which keep the constants alive
        self._native = sequences.Launches(
            [
                (launch, list(map(located, launch.tensors)), list(map(located, ys)), panels(launch))
                for launch, ys in launches
            ]
        )

    def run(self, slots: Slots) -> None:
        arrays = [x.array(slots) for x in self.inputs]
        for y in self.outputs:
            slots[y.index] = np.empty(y.shape, y.dtype)
            arrays.append(slots[y.index])
        arena = self._memory.arena(self._size + _LINE)
        try:
            start = arena.ctypes.data
            self._native.run([start + -start % _LINE, *[x.ctypes.data for x in arrays]])
        finally:
            self._memory.arenas.append(arena)


def plan_buffers(launches: Sequence[Planned], inner: set[int]) -> tuple[dict[int, int], int]:
    """Lays out the `inner` slots by first fit. Returns their offsets and the arena's size."""
    last_use = {
        x.index: n for n, each in enumerate(launches) for x in (*each.outputs, *each.inputs)
    }
    offsets, size = {}, 0
    live: list[tuple[int, int, int]] = []  # (start, end, last use), sorted
    for place, each in enumerate(launches):
        live = [buffer for buffer in live if buffer[2] >= place]
        for y in (y for y in each.outputs if y.index in inner):
            length = -(-math.prod(y.shape) * np.dtype(y.dtype).itemsize // _LINE) * _LINE
            start = 0
            for begin, end, _ in live:
                if begin - start >= length:
                    break
                start = max(start, end)
            bisect.insort(live, (start, start + length, last_use[y.index]))
            offsets[y.index], size = start, max(size, start + length)
    return offsets, size
