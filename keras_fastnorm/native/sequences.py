"""Many launches in one call of the C interface, and weights that are packed only once."""

import ctypes
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from keras_fastnorm.native import library
from keras_fastnorm.ops.base import Launch


class Place(NamedTuple):
    buffer: int  # an index into the buffers of a call, or -1 for none
    offset: int  # in bytes. With no buffer, it is an address.


Tensor = tuple[Place, tuple[int, ...], str]  # with its shape and dtype


class Panels:
    """Holds one convolution's weights, and the packed copies that its kernels cache."""

    def __init__(self, weights: Any) -> None:
        c, self._weights = library.require().c, weights
        self.address = c.fastnorm_new_panels()
        if not self.address:
            raise MemoryError
        # At exit another thread may still be in a call.
        weakref.finalize(
            self, c.fastnorm_delete_panels, ctypes.c_void_p(self.address)
        ).atexit = False


class _Planned(ctypes.Structure):
    _fields_ = (
        ("launch", library.CLaunch),
        ("buffers", ctypes.POINTER(ctypes.c_int32)),
        ("panels", ctypes.c_void_p),
    )


class Launches:
    def __init__(
        self, launches: Sequence[tuple[Launch, list[Tensor], list[Tensor], Panels | None]]
    ) -> None:
        """Each item is a launch, its inputs, its outputs, and any packed weights."""
        self._c, self._held = library.require().c, list[Any]()
        self._all = (_Planned * len(launches))()
        for index, (launch, inputs, outputs, panels) in enumerate(launches):
            own = library.c_launch(
                launch.name, _buffers(inputs), _buffers(outputs), launch.attributes, launch.absent
            )
            buffers = [place.buffer for place, _, _ in (*inputs, *outputs)]
            array = (ctypes.c_int32 * len(buffers))(*buffers)
            self._all[index] = _Planned(own, array, panels and panels.address)
            self._held += own, panels

    def run(self, addresses: Sequence[int]) -> None:
        """Runs all launches on the buffers at `addresses`, with the GIL released."""
        buffers, error = (ctypes.c_void_p * len(addresses))(*addresses), library.Error()
        count = ctypes.c_int64(len(self._all))
        if status := self._c.fastnorm_launch_all(self._all, count, buffers, error):
            raise library.failure(status, error)


def _buffers(tensors: list[Tensor]) -> library.Buffers:
    dtypes = [library.DTYPES.get(dtype, library.OTHER_DTYPE) for _, _, dtype in tensors]
    return [place.offset for place, _, _ in tensors], [shape for _, shape, _ in tensors], dtypes
