"""Finds and loads the C interface, once, when it is first needed. It needs no framework."""

import ctypes
import functools
import importlib.metadata
import itertools
import struct
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from keras_fastnorm import cgroups, notices

_FILE = "libfastnorm.so"
REMEDY = (
    "Our kernels need Linux or macOS, so on Windows use WSL 2."
    if sys.platform == "win32"
    else "Install a C++17 compiler, and then this package again with pip's --no-cache-dir."
)
_ERRORS = {1: ValueError, 2: MemoryError}
_INTEGERS, _FLOATS, _STRING = range(3)
# As csrc/fastnorm.h numbers them.
DTYPES = {"float32": 0, "float16": 1, "bfloat16": 2, "uint8": 4, "bool": 4}
OTHER_DTYPE = 3

# For a list of tensors: their addresses, their shapes, and their dtype codes.
Buffers = tuple[Iterable[int], Sequence[tuple[int, ...]], Iterable[int]]
Value = bool | int | float | str | tuple[int, ...] | tuple[float, ...]
Attributes = tuple[tuple[str, Value], ...]


# A fastnorm_tensor: the addresses of its data and of its sizes, its rank and its dtype. Packing
# these takes a third of the time that ctypes' own structures would.
_TENSOR = struct.Struct("PPii")


class _Attribute(ctypes.Structure):
    _fields_ = (
        *(("name", ctypes.c_char_p), ("type", ctypes.c_int32)),
        *(("count", ctypes.c_int64), ("data", ctypes.c_void_p)),
    )


class CLaunch(ctypes.Structure):
    _fields_ = (
        ("kernel", ctypes.c_char_p),
        *(("inputs", ctypes.c_char_p), ("input_count", ctypes.c_int64)),
        *(("outputs", ctypes.c_char_p), ("output_count", ctypes.c_int64)),
        *(("attributes", ctypes.POINTER(_Attribute)), ("attribute_count", ctypes.c_int64)),
        ("absent", ctypes.c_uint32),
    )


Error = ctypes.c_char * 512


def _typed(value: Value) -> tuple[int, list[Any]]:
    """An attribute's type, and its values as a list.

    Whole numbers become integers, which a float attribute accepts too. So 1, 1.0 and True, which
    are equal as cache keys, are also encoded alike.
    """
    if isinstance(value, str):
        return _STRING, [value]
    values = value if isinstance(value, tuple) else (value,)
    if all(abs(number) < 2**53 and number == int(number) for number in values):
        return _INTEGERS, [int(number) for number in values]
    return _FLOATS, [float(number) for number in values]


@functools.lru_cache(maxsize=1024)
def flattened(attributes: Attributes) -> dict[str, list[Any]]:
    """The attributes as lists of one type each, as TensorFlow's FastNormCall op takes them."""
    names, types, counts = [], [], []
    by_type: dict[int, list[Any]] = {_INTEGERS: [], _FLOATS: [], _STRING: []}
    for name, value in attributes:
        kind, values = _typed(value)
        names.append(name)
        types.append(kind)
        counts.append(len(values))
        by_type[kind] += values
    integers, floats, strings = by_type.values()
    return dict(
        names=names, types=types, counts=counts, integers=integers, floats=floats, strings=strings
    )


@functools.lru_cache(maxsize=1024)
def _attribute_array(attributes: Attributes) -> tuple[Any, int]:
    array = (_Attribute * len(attributes))()
    for index, (name, value) in enumerate(attributes):
        kind, values = _typed(value)
        if kind == _STRING:
            data: Any = ctypes.create_string_buffer(values[0].encode())
        else:
            number = ctypes.c_int64 if kind == _INTEGERS else ctypes.c_double
            data = (number * len(values))(*values)
        # A cast, unlike an address, keeps the data alive.
        pointer = ctypes.cast(data, ctypes.c_void_p)
        array[index] = _Attribute(name.encode(), kind, len(values), pointer)
    return array, len(array)


@functools.lru_cache(maxsize=1024)
def _sizes(shape: tuple[int, ...]) -> Any:
    return (ctypes.c_int64 * len(shape))(*shape)


def _listed(name_at: Any) -> list[str]:
    return [name.decode() for name in itertools.takewhile(bool, map(name_at, itertools.count()))]


@dataclass(frozen=True)
class Library:
    path: Path
    c: ctypes.CDLL  # see csrc/fastnorm.h

    @property
    def isa(self) -> str:
        return str(self.c.fastnorm_isa().decode())

    @property
    def supported_isas(self) -> list[str]:
        return _listed(self.c.fastnorm_supported_isa)

    @property
    def supported_tiles(self) -> list[str]:
        return _listed(self.c.fastnorm_supported_tile)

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
        inputs: Buffers,
        outputs: Buffers,
        attributes: Attributes,
        absent: int = 0,
    ) -> None:
        """Runs a kernel. Bit i of `absent` is set if its input i is left out of `inputs`."""
        launch, error = c_launch(name, inputs, outputs, attributes, absent), Error()
        if status := self.c.fastnorm_launch_kernel(launch, error):
            raise failure(status, error)


def c_launch(
    name: str, inputs: Buffers, outputs: Buffers, attributes: Attributes, absent: int
) -> CLaunch:
    """Builds the C struct for a launch. Keep the result alive: it owns what it points to."""
    lists: list[Any] = []
    held: list[Any] = []
    for addresses, shapes, dtypes in (inputs, outputs):
        sizes = [*map(_sizes, shapes)]
        fields = addresses, map(ctypes.addressof, sizes), map(len, shapes), dtypes
        lists += b"".join(map(_TENSOR.pack, *fields)), len(shapes)
        held += sizes
    launch = CLaunch(name.encode(), *lists, *_attribute_array(attributes), absent)
    launch.sizes = held
    return launch


def failure(status: int, error: Any) -> Exception:
    return _ERRORS.get(status, RuntimeError)(error.value.decode())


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
    """Warns once if `problem` makes us fall back to the framework's ops. Returns `problem`."""
    if problem:
        notices.warn_once(
            f"keras_fastnorm is using {whose} slower ops, because {problem}. {REMEDY}"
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
    if not hasattr(c, "fastnorm_launch_all"):
        return "the compiled library is of an older release"
    for function in (c.fastnorm_isa, c.fastnorm_supported_isa, c.fastnorm_supported_tile):
        function.restype = ctypes.c_char_p
    c.fastnorm_new_panels.restype = ctypes.c_void_p
    c.fastnorm_select_isa.restype = ctypes.c_bool
    c.fastnorm_launch_kernel.argtypes = ctypes.POINTER(CLaunch), ctypes.c_char_p
    c.fastnorm_set_threads(cgroups.cores())
    return Library(path, c)


def _find() -> Path | None:
    paths = [Path(folder) / _FILE for folder in sys.modules[__package__].__path__]
    # A checkout in the working directory shadows the installed package, which has the library.
    for installed in importlib.metadata.distributions(name="keras-fastnorm"):
        paths.append(Path(str(installed.locate_file(f"keras_fastnorm/native/{_FILE}"))))
    return next((path for path in paths if path.is_file()), None)
