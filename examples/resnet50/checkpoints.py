"""Checkpoints. Each is one .npz file, so that one rename makes it appear whole.

Format 1 has no `format` field, no history and no loss without L2. It stores the kernel of a 3x3
convolution with a single output pixel, and the optimizer's state for it, as a matrix.
"""

import json
import math
import re
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from resnet50 import folder
from resnet50.messages import RunError, warn

_NAME = re.compile(r"checkpoint-(\d+)\.npz")
_FORMAT = 2


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    configuration: dict[str, Any]
    progress: dict[str, Any]
    format: int = 1

    def check_configuration(self, configuration: Mapping[str, Any]) -> None:
        differences = [
            f"{name} was {self.configuration.get(name)}, now {value}"
            for name, value in configuration.items()
            if self.configuration.get(name) != value
        ]
        if differences:
            raise RunError(
                f"--model_dir {self.path.parent} holds a run of another configuration "
                f"({'; '.join(differences)}); repeat its command or choose another folder"
            )

    def restore(self, variables: Sequence[Any]) -> None:
        with np.load(self.path) as stored:
            shapes = json.loads(stored["shapes"].item())
            if len(shapes) != len(variables) or not all(map(self._fits, shapes, variables)):
                raise RunError(f"{self.path} does not fit this model and optimizer")
            for index, variable in enumerate(variables):
                variable.assign(stored[f"arr_{index}"].reshape(variable.shape))

    def _fits(self, stored: list[int], variable: Any) -> bool:
        shape = list(variable.shape)
        flat = self.format == 1 and len(shape) == 4 and stored == [math.prod(shape[:3]), shape[3]]
        return flat or stored == shape


def latest(model_dir: Path) -> Checkpoint | None:
    """The newest checkpoint that passes its checksums."""
    paths = _by_step(model_dir)
    for step in sorted(paths, reverse=True):
        try:
            record = _checked_record(paths[step])
        except Exception as fault:  # A damaged archive can raise nearly anything.
            problem = f"cannot read {paths[step]}: {fault}"
            if step == min(paths):
                raise RunError(f"{problem}; restore it or choose another --model_dir") from fault
            warn(f"{problem}; trying the checkpoint before it")
            continue
        if record.get("format", 1) > _FORMAT:
            raise RunError(f"{paths[step]} was written by a later release; resume it with that")
        return Checkpoint(paths[step], step, **record)
    return None


def _checked_record(path: Path) -> dict[str, Any]:
    with zipfile.ZipFile(path) as archive:
        if member := archive.testzip():
            raise ValueError(f"{member} fails its checksum")
    with np.load(path) as stored:
        # No checksum covers the archive's directory.
        count = len(json.loads(stored["shapes"].item()))
        if missing := {f"arr_{index}" for index in range(count)} - set(stored.files):
            raise ValueError(f"{min(missing)} is missing")
        return dict(json.loads(stored["record"].item()))


def save(
    model_dir: Path,
    step: int,
    variables: Sequence[Any],
    configuration: Mapping[str, Any],
    progress: Mapping[str, Any],
) -> None:
    """Writes a checkpoint, then deletes the earlier ones but the last."""
    record = json.dumps({"format": _FORMAT, "configuration": configuration, "progress": progress})
    with folder.replacing(model_dir / f"checkpoint-{step}.npz") as draft:
        # NumPy reads the variables one at a time, so there is no second copy of them all.
        np.savez(draft, *variables, shapes=json.dumps(_shapes(variables)), record=record)
    paths = _by_step(model_dir)
    for old in sorted(earlier for earlier in paths if earlier < step)[:-1]:
        paths[old].unlink(missing_ok=True)


def _by_step(model_dir: Path) -> dict[int, Path]:
    matches = {path: _NAME.fullmatch(path.name) for path in model_dir.glob("checkpoint-*")}
    return {int(match[1]): path for path, match in matches.items() if match}


def _shapes(variables: Sequence[Any]) -> list[list[int]]:
    return [list(variable.shape) for variable in variables]
