"""Launches Triton kernels, and turns them all off once one has failed."""

import functools
import importlib
from typing import Any

import torch
from packaging.version import Version

from keras_fastnorm import notices
from keras_fastnorm.backends.torch import compat
from keras_fastnorm.ops.kernels import Withdrawn

_OLDEST = Version("3.6.0")
# Without `maxnreg`, the assembler spills a few registers to raise occupancy.
_OPTIONS = {"num_warps": 8, "enable_fp_fusion": True, "maxnreg": 255}
_TENSORS = (torch.Tensor, torch.nn.Parameter)

failure = ""  # why no kernel is launched any more
_compiled: dict[tuple[Any, ...], Any] = {}


@functools.cache
def _triton() -> Any:
    """The triton module, or why it can't be used. Its import is slow, so it waits until needed."""
    try:
        triton = importlib.import_module("triton")
    except ImportError:
        return "Triton is not installed"
    old = Version(triton.__version__) < _OLDEST
    return f"Triton {triton.__version__} is older than {_OLDEST}" if old else triton


@torch.compiler.assume_constant_result
def unavailable() -> str:
    return _triton() if isinstance(_triton(), str) else ""


def version() -> str:
    return unavailable() or str(_triton().__version__)


def is_interpreted() -> bool:
    return bool(_triton().knobs.runtime.interpret)


@functools.cache
def kernels(name: str) -> Any:
    """Imports one of this folder's kernel modules, which need Triton, at its first use."""
    return importlib.import_module(f"keras_fastnorm.backends.torch.triton.{name}")


def give_up(why: str) -> str:
    global failure
    if not failure:
        failure = why
        notices.warn_once(f"keras_fastnorm: {why}, so PyTorch's own kernels run.")
    return failure


def describe(error: Exception) -> str:
    last_line = str(error).strip().rpartition("\n")[2]
    return f"a Triton kernel failed ({type(error).__name__}: {last_line[:200]})"


def launch(kernel: Any, programs: int, arguments: tuple[Any, ...], constants: tuple) -> None:
    """Launches a kernel. Triton's dispatch is slower than most kernels, so it runs only once.

    Reusing the compiled kernel is sound because it is specialized only on its arguments' types, and
    on an alignment that the callers guarantee.
    """
    types = [x.dtype if x.__class__ in _TENSORS else x.__class__ for x in arguments]
    device = (arguments[1] if arguments[0] is None else arguments[0]).get_device()
    key = (kernel.fn, device, constants, *types)
    before = compat.exchange_device(device)
    try:
        if (known := _compiled.get(key)) is not None:
            _, run, stream_of, handles = known
            run(programs, 1, 1, stream_of(device), *handles, *arguments, *constants)
        elif compiled := kernel[(programs,)](*arguments, *constants, **_OPTIONS):  # not interpreted
            stream_of = _triton().runtime.driver.active.get_current_stream
            handles = compiled.function, compiled.packed_metadata, None, None, None  # no hooks
            _compiled[key] = compiled, compiled.run, stream_of, handles
    except Exception as error:  # Triton raises many types, as for a missing C compiler
        raise Withdrawn(give_up(describe(error))) from error
    finally:
        if before != device:
            compat.return_to_device(before)
