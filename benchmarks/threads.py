"""How evenly each kernel's tasks would be shared by more threads than this machine may have."""

import collections
import ctypes
import heapq
from collections.abc import Callable
from typing import Any
from unittest import mock

import page
import transformer_models

from keras_fastnorm.native import library
from keras_fastnorm.tools.cli import workloads

_THREADS = (16, 64)
_WATCHER = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_double), ctypes.c_int64)


def _busiest(seconds: list[float], threads: int) -> float:
    """Each task goes to the thread that is free first."""
    loads = [0.0] * threads
    for task in seconds:
        heapq.heapreplace(loads, loads[0] + task)
    return max(loads)


def largest_shares(step: Callable[[], object], threads: int) -> dict[str, float]:
    """For each kernel, the share of its tasks' time that the busiest threads would have."""
    core, call, running = library.require(), library.Library.call, [""]
    busiest, total = (collections.defaultdict[str, float](float) for _ in range(2))

    def named(self: library.Library, name: str, *arguments: Any) -> None:
        running[0] = name
        call(self, name, *arguments)

    @_WATCHER
    def watcher(seconds: Any, count: int) -> None:
        for name in ("all", *running):
            total[name] += sum(seconds[:count])
            busiest[name] += _busiest(seconds[:count], threads)

    step()
    before = core.threads
    core.set_threads(threads)
    core.c.fastnorm_watch_tasks(watcher)
    try:
        with mock.patch.object(library.Library, "call", named):
            step()
    finally:
        core.c.fastnorm_watch_tasks(None)
        core.set_threads(before)
    return {name: busiest[name] / total[name] for name in sorted(total, key=lambda n: -total[n])}


def shares() -> str:
    steps: dict[str, Any] = {
        "ResNet50, batch 16": workloads.make_step(True, model="ResNet50", batch_size=16),
        "ResNet50, batch 1": workloads.make_step(True, model="ResNet50", batch_size=1),
        "encoder": transformer_models.step("encoder", True),
    }
    found = {(name, n): largest_shares(step, n) for name, step in steps.items() for n in _THREADS}
    rows = []
    for kernel in dict.fromkeys(kernel for own in found.values() for kernel in own):
        rows.append([kernel if kernel == "all" else f"`{kernel}`"])
        for name in steps:
            own = [found[name, n][kernel] for n in _THREADS if kernel in found[name, n]]
            rows[-1].append(" / ".join(f"{share:.1%}" for share in own))
    return page.table(["kernel", *steps], rows)
