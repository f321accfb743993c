"""How evenly each kernel's tasks would be shared by more threads than this machine may have."""

import collections
import ctypes
import heapq
import time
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


def largest_shares(step: Callable[[], object], threads: int) -> dict[str, tuple[float, float]]:
    """For each kernel: the busiest thread's time, with all that is not in a task; and the total."""
    core, call = library.require(), library.Library.call
    busiest, total = collections.Counter[str](), collections.Counter[str]()
    jobs: list[list[float]] = []

    def timed(self: library.Library, name: str, *arguments: Any) -> None:
        jobs.clear()
        start = time.perf_counter()
        call(self, name, *arguments)
        elapsed: Any = time.perf_counter() - start
        total[name] += elapsed
        busiest[name] += elapsed - sum(sum(job) - _busiest(job, threads) for job in jobs)

    watcher = _WATCHER(lambda seconds, count: jobs.append(seconds[:count]))
    step()
    before = core.threads
    core.set_threads(threads)
    core.c.fastnorm_watch_tasks(watcher)
    try:
        step()
        with mock.patch.object(library.Library, "call", timed):
            step()
    finally:
        core.c.fastnorm_watch_tasks(None)
        core.set_threads(before)
    found = {name: (busiest[name], seconds) for name, seconds in total.most_common()}
    return {"all": (busiest.total(), total.total()), **found}


def shares() -> str:
    steps = {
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
            rows[-1].append(" / ".join(f"{busiest / total:.0%}" for busiest, total in own))
    return page.table(["kernel", *steps], rows)
