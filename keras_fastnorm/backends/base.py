"""What a backend provides. The defaults need nothing but `keras.ops`."""

import contextlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import keras

from keras_fastnorm.ops import norm_reference, update
from keras_fastnorm.ops.kernels import Context
from keras_fastnorm.ops.norm import Backlog, NormKernel
from keras_fastnorm.ops.producer import ProducerKernel
from keras_fastnorm.ops.update import UpdateKernel

NO_OTHER = f"the {keras.backend.backend()} backend"

# Libraries below the backend's allocator report exhaustion under a general error type.
_SIGNS = (
    *("resource_exhausted", "out of memory", "alloc_failed", "can't allocate memory"),
    "dst tensor is not initialized",
)


class Devices:
    exhaustion: tuple[type[Exception], ...] = (MemoryError,)
    general_errors: tuple[type[Exception], ...] = (RuntimeError,)

    def gpus(self) -> list[tuple[str, tuple[int, ...]]]:
        """The name and compute capability of each GPU that the backend may use."""
        return []

    def uses_cpu_bfloat16(self) -> bool:
        """Whether it would use a CPU's bfloat16 instructions."""
        return False

    def onednn_is_on(self) -> bool | None:
        """None where the user has no say in it."""
        return None

    def on_gpu(self, model: keras.Model) -> bool:
        """Whether the model trains in a memory of its own, which can run out without harm."""
        return False

    def spans_processes(self, model: keras.Model) -> bool:
        """Whether other processes train the model in step, on batches that this one never sees."""
        return False

    def is_exhaustion(self, error: Exception) -> bool:
        hinted = any(sign in str(error).lower() for sign in _SIGNS)
        general = isinstance(error, self.general_errors)
        return isinstance(error, self.exhaustion) or (general and hinted)

    def peak_during(self, work: Callable[[], object]) -> float:
        """The most MiB allocated on any one GPU while `work` runs."""
        raise NotImplementedError(f"Can't measure a GPU's memory on {NO_OTHER}.")

    def release(self) -> None:
        """Hands back cached blocks, which were cut for another batch size."""

    def same_random_state(self) -> contextlib.AbstractContextManager[Any]:
        """Puts the framework's own generators back at the end."""
        return contextlib.nullcontext()


class Span(NamedTuple):
    """Time that no other span counts."""

    path: str  # holds the labels around the op, or around the op that it is the gradient of
    seconds: float


class Profiler:
    PREFIX = "fastnorm_label"

    def label(self, name: str) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def run(self, step: Callable[[], object]) -> list[Span]:
        return []


class Eager(NamedTuple):
    """What keeps a step's Python short, on a backend that runs it in every step."""

    # All that the choice of a kernel depends on, but for the layer and its tensors. None if that
    # is not known.
    situation: Callable[[], Hashable]
    signature: Callable[[Any], Hashable]  # the same, of a tensor or None
    backlog: Callable[[], Backlog]
    clear_gradients: Callable[[Any], None]  # of a model


@dataclass(frozen=True)
class Backend:
    # The tables for `select`. Those of norms and updates end on a kernel that takes everything.
    norms: tuple[NormKernel, ...] = (
        NormKernel("portable", norm_reference.forward, plain=True, note=NO_OTHER),
    )
    producers: Mapping[type, tuple[ProducerKernel, ...]] = field(default_factory=dict)  # by spec
    updates: tuple[UpdateKernel, ...] = (
        UpdateKernel("portable", update.reference, plain=True, note=NO_OTHER),
    )
    # (gradients, Keras' own check). A backend that has this may also take whole steps.
    all_finite: Callable[..., Any] | None = None
    # Why the native kernels didn't load. None if it has no binding of them.
    native_problem: Callable[[], str] | None = None
    facts: Callable[[], dict[str, str]] = dict  # for `doctor`

    # For work on some tensors and variables, called for training or not.
    context: Callable[[Sequence[Any], bool], Context] = lambda operands, training: Context()
    # Whether a tensor is part of the graph being traced, which prunes what goes unused.
    is_traced: Callable[[Any], bool] = lambda tensor: False
    # Whether ops whose results go unused are likely to be left out.
    prunes: Callable[[], bool] = lambda: False
    # Whether a tape records any of some tensors. Set only where tapes watch frozen weights too.
    is_taped: Callable[[Sequence[Any]], bool] | None = None
    # Whether a compiler is reading our Python code, which must then keep no state.
    is_compiling: Callable[[], bool] = lambda: False
    # Marks a function that such a compiler must run instead of reading it.
    constant: Callable[[Any], Any] = lambda function: function
    # Whether the framework runs a user's code around a layer's call, or around every layer's.
    is_hooked: Callable[[Any], bool] = lambda layer: False
    are_all_hooked: Callable[[], bool] = lambda: False
    # Keeps an eager call from holding on to tensors for a backward pass.
    no_gradients: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    compiler: str = "XLA"  # what `jit_compile` turns on
    keeps_traces: bool = False  # whether a traced step ignores later changes to `trainable`
    eager: Eager | None = None
    devices: Devices = field(default_factory=Devices)
    profiler: Profiler = field(default_factory=Profiler)
