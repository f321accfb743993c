"""How much memory this process holds, and how much more it may take. All figures are in MiB."""

import contextlib
import ctypes
import gc
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from keras_fastnorm import cgroups

MB = 2**20

_SAMPLE_SECONDS = 0.002


def peak_mb() -> float:
    """The most resident memory that this process has held."""
    # Prefer /proc to getrusage, whose peak on Linux starts from the parent's.
    if kilobytes := _field(cgroups.PROC / "self/status", "VmHWM"):
        return kilobytes / 1024
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset / MB
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / MB if sys.platform == "darwin" else peak / 1024


def resident_mb() -> float:
    return psutil.Process().memory_info().rss / MB


def available_mb() -> float:
    """What the machine and every enclosing cgroup have left."""
    return min([psutil.virtual_memory().available / MB, *_cgroup_headrooms()])


def peak_during(work: Callable[[], object]) -> float:
    """The most resident memory held while `work` runs."""
    earlier_peak, highest = peak_mb(), resident_mb()
    done = threading.Event()

    # The system's high-water mark is exact, but misses peaks below an earlier one. So sample too.
    def sample() -> None:
        nonlocal highest
        while not done.wait(_SAMPLE_SECONDS):
            highest = max(highest, resident_mb())

    sampler = threading.Thread(target=sample, daemon=True)
    sampler.start()
    try:
        work()
    finally:
        done.set()
        sampler.join()
    peak = peak_mb()
    return peak if peak > earlier_peak else max(highest, resident_mb())


def release() -> None:
    """Hands freed memory back to the system, so that it isn't counted in the next measurement."""
    gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _cgroup_headrooms() -> Iterator[float]:
    for folder, version in cgroups.folders("memory"):
        if version == 2:
            limits, usage, cache = ["memory.max", "memory.high"], "memory.current", "inactive_file"
        else:
            limits, usage = ["memory.limit_in_bytes"], "memory.usage_in_bytes"
            cache = "total_inactive_file"
        for name in limits:
            with contextlib.suppress(ValueError):  # no such file, or "max"
                room = int(cgroups.read(folder / name)) - int(cgroups.read(folder / usage))
                yield max(0, room + (_field(folder / "memory.stat", cache) or 0)) / MB


def _field(path: Path, name: str) -> int | None:
    """The number after `name` in a file of one figure a line."""
    rows = (line.replace(":", " ").split() for line in cgroups.read(path).splitlines())
    return next((int(row[1]) for row in rows if row[:1] == [name]), None)
