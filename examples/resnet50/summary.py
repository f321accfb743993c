"""summary.json, the record that a run leaves in its model folder."""

import json
import math
import os
import resource
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from resnet50.messages import RunError


def prepare_folder(model_dir: Path | None) -> Path:
    """Makes the folder and proves it writable, so that a run does not fail at its very end."""
    if model_dir is None:
        return Path(tempfile.mkdtemp(prefix="resnet50-"))
    try:
        model_dir.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=model_dir).close()
    except OSError as fault:
        raise RunError(f"cannot use --model_dir {model_dir}: {fault.strerror}") from fault
    return model_dir


def write(model_dir: Path, fields: Mapping[str, object]) -> Path:
    """Replaces summary.json in one step. JSON has no NaN or infinity: they become null."""
    strict = {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in fields.items()
    }
    path = model_dir / "summary.json"
    draft = model_dir / f".summary.{os.getpid()}.tmp"
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write(json.dumps(strict, indent=2, allow_nan=False) + "\n")
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as fault:
        raise RunError(f"cannot write {path}: {fault.strerror}") from fault
    finally:
        draft.unlink(missing_ok=True)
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
