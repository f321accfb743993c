"""What a backend provides. The defaults need nothing but `keras.ops`."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import keras

from keras_fastnorm.ops import portable, update
from keras_fastnorm.ops.base import Pullback
from keras_fastnorm.ops.kernels import Context, Kernel
from keras_fastnorm.ops.tensors import Shape, known
from keras_fastnorm.ops.update import UpdateKernel

_NO_KERNEL = f"we leave it to the {keras.backend.backend()} backend"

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
        """Whether the framework would use a CPU's bfloat16 instructions."""
        return False

    def onednn_is_on(self) -> bool | None:
        """Whether oneDNN is on, or None on a backend that has no switch for it."""
        return None

    def on_gpu(self, model: keras.Model) -> bool:
        """Whether the model trains on a GPU, where running out of memory is a catchable error."""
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
        raise NotImplementedError(f"Can't measure a GPU's memory on {keras.backend.backend()}.")

    def release(self) -> None:
        """Frees the allocator's cached blocks, which were sized for another batch."""

    def same_random_state(self) -> contextlib.AbstractContextManager[Any]:
        """A context that restores the framework's own random generators on exit."""
        return contextlib.nullcontext()


class Span(NamedTuple):
    """One op's self time in a profile."""

    path: str  # the labels around the op; for a gradient, those around its forward op
    seconds: float


class Profiler:
    PREFIX = "fastnorm_label"

    def label(self, name: str) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def run(self, step: Callable[[], object]) -> list[Span]:
        return []


class Snapshots:
    """Copies and checks all of a model's variables in few calls, for rolling back a step."""

    def traced(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function

    def parts(self, variable: keras.Variable) -> Sequence[Any]:
        """The variables that hold its value on each device."""
        return [variable]

    def copy(self, tensors: Sequence[Any]) -> list[Any]:
        return [keras.ops.copy(x) for x in tensors]

    def finite(self, tensors: Sequence[Any]) -> Any:
        """A boolean vector: for each tensor, whether all its elements are finite."""
        return keras.ops.stack([keras.ops.all(keras.ops.isfinite(x)) for x in tensors])


@dataclass(frozen=True)
class Backend:
    # For each op, its kernels with the best first. An op with none runs Keras' own code.
    kernels: Mapping[type, tuple[Kernel, ...]] = field(
        default_factory=lambda: portable.table(note=_NO_KERNEL)
    )
    updates: tuple[UpdateKernel, ...] = (
        UpdateKernel("portable", update.reference, plain=True, note=_NO_KERNEL),
    )
    pullback: Pullback = lambda function, sources, dy: [dy * 0]  # by default there are no gradients
    # (gradients, Keras' own check) gives whether all are finite. `whole_step` kernels need it.
    all_finite: Callable[..., Any] | None = None
    # Gives why the native kernels didn't load, or "". None if the backend has no binding.
    native_problem: Callable[[], str] | None = None
    facts: Callable[[], dict[str, str]] = dict  # for `doctor`

    # (tensors and variables, training) gives the `Context` of a call on them.
    context: Callable[[Sequence[Any], bool], Context] = lambda inputs, training: Context()
    # For each tensor or variable, whether a gradient is likely to be taken through it.
    learning: Callable[[Sequence[Any]], tuple[bool, ...]] = lambda inputs: (False,) * len(inputs)
    # A tensor's shape, with None for each unknown size. None if even the rank is unknown.
    shape_of: Callable[[Any], Shape | None] = lambda x: known(tuple(x.shape))
    # A placeholder with this shape and dtype and no data, or None if the backend can't make one.
    stand_in: Callable[[Shape, str], Any] = lambda shape, dtype: None
    # The function graph being traced, on a backend where a user's function has a trace of its own.
    trace: Callable[[], Any] = lambda: None
    # Whether ops need name scopes, because a graph or a profiler will show them.
    names_ops: Callable[[], bool] = lambda: False
    # Whether a compiler (Dynamo) is tracing our Python code, which must then keep no state.
    is_compiling: Callable[[], bool] = lambda: False
    # Whether that compiler is tracing this function, or may trace the next one that is called.
    reads_python: Callable[[], bool] = lambda: False
    # Marks a function that the compiler must call for real instead of tracing it.
    constant: Callable[[Any], Any] = lambda function: function
    # Wraps a user's function as the framework would have without our patch, as AutoGraph does.
    as_users_code: Callable[[Any], Any] = lambda function: function
    # Whether the framework runs a user's code around a layer's call.
    is_hooked: Callable[[Any], bool] = lambda layer: False
    # Why no layer's call may be fused now, such as a global hook. The text follows a layer's name.
    watcher_of_all: Callable[[], str] = str
    # Keeps an eager call from holding on to tensors for a backward pass.
    no_gradients: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    # A quicker `zero_grad` of a model, on a backend that runs Python in every step.
    clear_gradients: Callable[[Any], None] | None = None
    compiler: str = "XLA"  # what `jit_compile` turns on
    keeps_traces: bool = False  # whether a traced step ignores later changes to `trainable`
    changes_in_place: bool = False  # whether `x += y` changes x for all who hold it

    devices: Devices = field(default_factory=Devices)
    profiler: Profiler = field(default_factory=Profiler)
    snapshots: Snapshots = field(default_factory=Snapshots)
