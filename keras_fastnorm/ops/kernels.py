"""The `Kernel` record, and `select`, the one place that chooses among kernels."""

import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

VARIABLE = "KERAS_FASTNORM_ROUTE"
_ROUTES = ("native", "triton", "framework", "portable")  # the fastest first
_BACKENDS = {"native": "TensorFlow, JAX or PyTorch", "triton": "PyTorch"}


class Withdrawn(RuntimeError):
    """A kernel failed before it changed anything, and is unsupported from now on."""


class Route(NamedTuple):
    name: str
    reason: str = ""  # why it is not the best one for this backend and device

    def __str__(self) -> str:
        return f"{self.name} ({self.reason})" if self.reason else self.name

    def noting(self, note: str) -> "Route":
        return Route(self.name, "; ".join(filter(None, (self.reason, note))))


class Context(NamedTuple):
    """What the framework is doing around a call. It is part of a program's cache key."""

    compiled: str = ""  # set, as a reason, if a compiler or a converter will see the ops
    observed: str = ""  # likewise for an export, a tracer or a gradient override
    on_cpu: bool = True
    differentiated: bool = True
    prunes: bool = False  # whether ops whose results go unused are left out
    recomputes: bool = False  # whether a tensor that no backward pass saves is really freed
    frozen: bool = False  # whether it is for a `Predictor`: fixed weights, costly framework calls
    device: str = "cpu"
    unusual: str = ""  # why our own kernels can't take these tensors
    state: Hashable = None  # anything else that the choice of a kernel depends on
    generator: Any = None  # the framework's generator of dropout masks, if we can reproduce it


@dataclass(frozen=True)
class Kernel:
    """One way to run an op, with its gradient.

    For a graph, `forward` takes an op and its inputs, and `applies` and `unsupported` take a node.
    For an optimizer, all three take a `Step`.
    """

    route: str
    forward: Callable[..., Any]
    # If `applies` is false, the kernel is skipped silently. The next two give a reason, or "".
    applies: Callable[[Any, Context], bool] = lambda work, context: True
    unsupported: Callable[[Any, Context], str] = lambda work, context: ""
    unavailable: Callable[[], str] = lambda: ""
    plain: bool = False  # whether it emits only ops that compilers and converters know
    compiles: bool = False  # whether a compiler can take it even though it is not `plain`
    cpu_only: bool = False
    note: str = ""  # for `report`, whenever it is chosen


K = TypeVar("K", bound=Kernel)


def forced() -> str:
    value = os.environ.get(VARIABLE) or "auto"
    if value not in ("auto", *_ROUTES):
        raise ValueError(
            f"Expected {VARIABLE} to be auto, {', '.join(_ROUTES)}. Received: {value!r}"
        )
    return value


def joined(*tables: Mapping[Any, Sequence[Kernel]]) -> dict[type, tuple[Kernel, ...]]:
    """Merges tables of kernels. For each op, those of earlier tables come first."""
    ops = dict.fromkeys(op for table in tables for op in table)
    return {op: tuple(kernel for table in tables for kernel in table.get(op, ())) for op in ops}


def check_forced(table: Sequence[Kernel], backend: str) -> None:
    """Raises if the forced route is native or Triton, and this backend doesn't have it."""
    wanted = forced()
    if wanted in _BACKENDS and all(kernel.route != wanted for kernel in table):
        raise ValueError(
            f"{VARIABLE}={wanted} needs the {_BACKENDS[wanted]} backend. Received: {backend}"
        )


def select(table: Sequence[K], work: Any, context: Context) -> tuple[K | None, Route]:
    """The first kernel that can run `work` here, or None for Keras' own code.

    A forced route rules out the faster ones. It never puts an op where it can't run.
    """
    wanted = forced()
    too_fast = _ROUTES[: _ROUTES.index(wanted)] if wanted != "auto" else ()
    reasons: list[str] = []
    ruled_out = ""
    for kernel in table:
        elsewhere = kernel.cpu_only and not context.on_cpu and kernel.route != wanted
        if elsewhere or not kernel.applies(work, context):
            continue
        if kernel.route in too_fast:
            ruled_out = f"{VARIABLE}={wanted}"
            continue
        reason = _unsupported(kernel, work, context, wanted)
        if not reason:
            passed = "; ".join(reasons) or ruled_out
            return kernel, Route(kernel.route, passed).noting(kernel.note)
        if reason not in reasons:
            reasons.append(reason)
    return None, Route("stock", "; ".join(reasons) or ruled_out)


def _unsupported(kernel: Kernel, work: Any, context: Context, wanted: str) -> str:
    outsider = ("" if kernel.compiles else context.compiled) or context.observed
    if outsider and not kernel.plain:
        return outsider
    problem = kernel.unavailable()
    if problem and kernel.route == wanted:
        raise RuntimeError(f"The {wanted} route is not available: {problem}.")
    return problem or kernel.unsupported(work, context)
