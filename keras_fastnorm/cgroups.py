"""The limits that a container puts on this process."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

PROC = Path("/proc")
ROOT = Path("/sys/fs/cgroup")


def folders(controller: str) -> Iterator[tuple[Path, int]]:
    """Yields the folder of each cgroup that encloses this process, and its version (1 or 2)."""
    for line in read(PROC / "self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root, version = (ROOT / controller, 1) if controllers else (ROOT, 2)
            # A parent's limit binds too, and a container may see its own group as the root.
            group = Path(path.lstrip("/"))
            yield from ((root / part, version) for part in (group, *group.parents))


def cores(by_affinity: bool = True) -> int:
    """How many threads can run at once, by the affinity and the CPU quota."""
    is_bound = by_affinity and hasattr(os, "sched_getaffinity")
    visible = len(os.sched_getaffinity(0)) if is_bound else os.cpu_count()
    found = [visible or 1]
    for folder, version in folders("cpu"):
        names = ["cpu.max"] if version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        with contextlib.suppress(ValueError):  # no such file, or "max"
            quota, period = map(int, " ".join(read(folder / name) for name in names).split())
            found += [math.ceil(quota / period)] if quota > 0 else []
    return min(found)


def read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
