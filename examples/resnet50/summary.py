"""summary.json, the record that a run leaves in its model folder."""

import json
import math
import resource
import sys
from collections.abc import Mapping
from pathlib import Path

from resnet50 import folder


def write(model_dir: Path, fields: Mapping[str, object]) -> Path:
    """Replaces summary.json in one step. JSON has no NaN or infinity: they become null."""
    strict = {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in fields.items()
    }
    path = model_dir / "summary.json"
    with folder.replacing(path) as draft:
        draft.write_text(json.dumps(strict, indent=2, allow_nan=False) + "\n", encoding="utf-8")
    return path


def peak_memory_mb() -> float:
    """This process's largest resident size so far, in MiB."""
    # On Linux getrusage also counts the peak of the process that started this one.
    status = Path("/proc/self/status")
    for line in status.read_bytes().splitlines() if status.exists() else []:
        if line.startswith(b"VmHWM:"):
            return int(line.split()[1]) / 2**10
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**20 if sys.platform == "darwin" else 2**10)
