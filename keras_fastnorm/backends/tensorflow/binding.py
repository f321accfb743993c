"""Loads the ops through which TensorFlow reaches the C interface, when they are first needed."""

import ctypes
import functools
import os
import threading
from pathlib import Path
from types import ModuleType

import tensorflow as tf

from keras_fastnorm.backends.tensorflow import compat
from keras_fastnorm.native import library

_UNSAVEABLE = (
    "It was traced for training, so it holds ops of keras_fastnorm, and the file would not load "
    "without them. Save the tf.function itself in place of its concrete function, or trace it "
    "with KERAS_FASTNORM_ROUTE=portable."
)
_lock = threading.Lock()  # replicas are traced on threads of their own


def problem() -> str:
    """Why there are no native ops, or an empty string."""
    found = _load()
    return library.notice(found if isinstance(found, str) else "", "TensorFlow's")


def ops() -> ModuleType:
    """The module of our ops. Call this for each op emitted: it marks the trace as unsaveable."""
    found = _load()
    if isinstance(found, str):
        raise RuntimeError(f"The native route is not available: {found}.")
    if not tf.executing_eagerly():
        compat.forbid_saving(_UNSAVEABLE)
    return found


def release_memory() -> None:
    """Returns the unused part of our ops' output arena to the system."""
    if not isinstance(_load(), str):
        ctypes.CDLL(_path(library.require())).fastnorm_trim_arena()


def _path(core: library.Library) -> str:
    return str(core.path.with_stem("libfastnorm_tensorflow"))


def _load() -> ModuleType | str:
    with _lock:
        core = library.load()
        return core if isinstance(core, str) else _open(core)


@functools.cache
def _open(core: library.Library) -> ModuleType | str:
    try:
        # On macOS our library names none of TensorFlow's, so the C API must be in the global scope.
        for framework in Path(tf.sysconfig.get_lib()).glob("libtensorflow_framework.2.dylib"):
            ctypes.CDLL(str(framework), mode=ctypes.RTLD_GLOBAL)
        loaded: ModuleType = tf.load_op_library(_path(core))
        if not compat.onednn_is_on():
            ctypes.CDLL(_path(core)).fastnorm_open_arena()
    except (OSError, AttributeError, tf.errors.OpError) as error:
        return f"the compiled library did not load ({error})"
    # No more threads than TensorFlow gives one op.
    exported = os.environ.get("TF_NUM_INTRAOP_THREADS", "")
    asked = tf.config.threading.get_intra_op_parallelism_threads()
    asked = asked or (int(exported) if exported.isdigit() else 0)
    if asked > 0:
        core.set_threads(min(asked, core.threads))
    return loaded
