"""Finds and loads the compiled library, once, when it is first needed."""

import ctypes
import importlib.metadata
import os
import sys
import threading
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import tensorflow as tf

from keras_fastnorm import hardware, notices

_FILE = "libfastnorm_ops.so"


@dataclass(frozen=True)
class Library:
    path: Path
    ops: ModuleType
    controls: ctypes.CDLL

    @property
    def isa(self) -> str:
        return str(self.controls.fastnorm_isa().decode())

    @property
    def supported_isas(self) -> list[str]:
        names: list[str] = []
        while name := self.controls.fastnorm_supported_isa(len(names)):
            names.append(name.decode())
        return names

    def select_isa(self, name: str) -> None:
        if not self.controls.fastnorm_select_isa(name.encode()):
            raise ValueError(f"Expected one of {self.supported_isas}. Received: {name!r}")

    @property
    def threads(self) -> int:
        return int(self.controls.fastnorm_threads())

    def set_threads(self, count: int) -> None:
        self.controls.fastnorm_set_threads(count)


_lock = threading.Lock()
_outcome: Library | str | None = None


def load() -> Library | str:
    """The library, or why there is none."""
    global _outcome
    if _outcome is None:
        with _lock:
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
        problem = "the compiled library is missing"
    else:
        try:
            return _open(path)
        except (OSError, AttributeError, tf.errors.OpError) as error:
            problem = f"the compiled library did not load ({error})"
    notices.warn_once(
        f"keras_fastnorm is using TensorFlow's slower ops, because {problem}. "
        "Install it again with a C++17 compiler on the PATH."
    )
    return problem


def _find() -> Path | None:
    paths = [Path(folder) / _FILE for folder in sys.modules[__package__].__path__]
    # A checkout in the working directory shadows the installed package, which has the library.
    for installed in importlib.metadata.distributions(name="keras-fastnorm"):
        paths.append(Path(str(installed.locate_file(f"keras_fastnorm/ops/{_FILE}"))))
    return next((path for path in paths if path.is_file()), None)


def _open(path: Path) -> Library:
    # Our library names no TensorFlow library, so the C API must be in the global scope.
    for framework in Path(tf.sysconfig.get_lib()).glob("libtensorflow_framework*2*"):
        ctypes.CDLL(str(framework), mode=ctypes.RTLD_GLOBAL)
    ops = tf.load_op_library(str(path))
    controls = ctypes.CDLL(str(path))
    controls.fastnorm_isa.restype = controls.fastnorm_supported_isa.restype = ctypes.c_char_p
    controls.fastnorm_select_isa.restype = ctypes.c_bool
    library = Library(path, ops, controls)
    library.set_threads(_thread_count())
    return library


def _thread_count() -> int:
    """As many as TensorFlow gives one op, and no more than the cores we may use."""
    cores = hardware.cores()
    exported = os.environ.get("TF_NUM_INTRAOP_THREADS", "")
    asked = tf.config.threading.get_intra_op_parallelism_threads()
    asked = asked or (int(exported) if exported.isdigit() else 0)
    return min(asked, cores) if asked > 0 else cores
