"""Finds and loads the C interface, once, when it is first needed. It needs no framework."""

import ctypes
import functools
import importlib.metadata
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from keras_fastnorm import cgroups, notices

_FILE = "libfastnorm.so"
_ERRORS = {1: ValueError, 2: MemoryError}

Buffer = tuple[int, tuple[int, ...], int]  # its address, its shape, and its dtype's number


class _Tensor(ctypes.Structure):
    _fields_ = (
        *(("data", ctypes.c_void_p), ("shape", ctypes.POINTER(ctypes.c_int64))),
        *(("rank", ctypes.c_int32), ("dtype", ctypes.c_int32)),
    )


class _Request(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        *(("inputs", ctypes.POINTER(_Tensor)), ("input_count", ctypes.c_int64)),
        *(("outputs", ctypes.POINTER(_Tensor)), ("output_count", ctypes.c_int64)),
        *(("numbers", ctypes.POINTER(ctypes.c_double)), ("number_count", ctypes.c_int64)),
        *(("text", ctypes.c_char_p), ("absent", ctypes.c_uint32)),
    )


@functools.lru_cache(maxsize=1024)
def _sizes(shape: tuple[int, ...]) -> Any:
    return (ctypes.c_int64 * len(shape))(*shape)


def _tensors(buffers: Sequence[Buffer]) -> tuple[Any, int]:
    items: list[Any] = [(data, _sizes(shape), len(shape), dtype) for data, shape, dtype in buffers]
    return (_Tensor * len(items))(*items), len(items)


@dataclass(frozen=True)
class Library:
    path: Path
    c: ctypes.CDLL  # see csrc/fastnorm.h

    @property
    def isa(self) -> str:
        return str(self.c.fastnorm_isa().decode())

    @property
    def supported_isas(self) -> list[str]:
        names: list[str] = []
        while name := self.c.fastnorm_supported_isa(len(names)):
            names.append(name.decode())
        return names

    def select_isa(self, name: str) -> None:
        if not self.c.fastnorm_select_isa(name.encode()):
            raise ValueError(f"Expected one of {self.supported_isas}. Received: {name!r}")

    @property
    def threads(self) -> int:
        return int(self.c.fastnorm_threads())

    def set_threads(self, count: int) -> None:
        self.c.fastnorm_set_threads(count)

    def borrow_team(self, team: Any) -> None:
        self.c.fastnorm_borrow_team(team)

    def call(
        self,
        name: str,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        numbers: Sequence[float],
        text: str,
        absent: int = 0,
    ) -> None:
        values, error = (ctypes.c_double * len(numbers))(*numbers), ctypes.create_string_buffer(512)
        lists = (*_tensors(inputs), *_tensors(outputs), values, len(values))
        request = _Request(name.encode(), *lists, text.encode(), absent)
        if status := self.c.fastnorm_call(ctypes.byref(request), error):
            raise _ERRORS.get(status, RuntimeError)(error.value.decode())


_outcome: Library | str | None = None


def load() -> Library | str:
    """The library, or why there is none."""
    global _outcome
    if _outcome is None:
        _outcome = _try_to_open()
    return _outcome


def require() -> Library:
    library = load()
    if isinstance(library, str):
        raise RuntimeError(f"The native route is not available: {library}.")
    return library


def notice(problem: str, whose: str) -> str:
    """Tells the user once if there is a problem, and gives it back."""
    if problem:
        notices.warn_once(
            f"keras_fastnorm is using {whose} slower ops, because {problem}. "
            "Install it again with a C++17 compiler on the PATH."
        )
    return problem


def _try_to_open() -> Library | str:
    path = _find()
    if path is None:
        return "the compiled library is missing"
    try:
        c = ctypes.CDLL(str(path))
    except OSError as error:
        return f"the compiled library did not load ({error})"
    if not hasattr(c, "fastnorm_pool_forward"):
        return "the compiled library is of an older release"
    c.fastnorm_isa.restype = c.fastnorm_supported_isa.restype = ctypes.c_char_p
    c.fastnorm_select_isa.restype = ctypes.c_bool
    c.fastnorm_set_threads(cgroups.cores())
    return Library(path, c)


def _find() -> Path | None:
    paths = [Path(folder) / _FILE for folder in sys.modules[__package__].__path__]
    # A checkout in the working directory shadows the installed package, which has the library.
    for installed in importlib.metadata.distributions(name="keras-fastnorm"):
        paths.append(Path(str(installed.locate_file(f"keras_fastnorm/native/{_FILE}"))))
    return next((path for path in paths if path.is_file()), None)
