"""Finds and loads the C interface, once, when it is first needed. It needs no framework."""

import ctypes
import importlib.metadata
import sys
from dataclasses import dataclass
from pathlib import Path

from keras_fastnorm import cgroups

_FILE = "libfastnorm.so"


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


def _try_to_open() -> Library | str:
    path = _find()
    if path is None:
        return "the compiled library is missing"
    try:
        c = ctypes.CDLL(str(path))
    except OSError as error:
        return f"the compiled library did not load ({error})"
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
