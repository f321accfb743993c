"""Checkpoints. Each is one .npz file, so that one rename makes it appear whole."""

import json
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


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    configuration: dict[str, Any]
    progress: dict[str, Any]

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
            if json.loads(stored["shapes"].item()) != _shapes(variables):
                raise RunError(f"{self.path} does not fit this model and optimizer")
            for index, variable in enumerate(variables):
                variable.assign(stored[f"arr_{index}"])


def latest(model_dir: Path) -> Checkpoint | None:
    """The newest checkpoint that passes its checksums."""
    paths = _by_step(model_dir)
    for step in sorted(paths, reverse=True):
        try:
            with zipfile.ZipFile(paths[step]) as archive:
                if member := archive.testzip():
                    raise ValueError(f"{member} fails its checksum")
            with np.load(paths[step]) as stored:
                return Checkpoint(paths[step], step, **json.loads(stored["record"].item()))
        except (OSError, EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile) as fault:
            problem = f"cannot read {paths[step]}: {fault}"
            if step == min(paths):
                raise RunError(f"{problem}; restore it or choose another --model_dir") from fault
            warn(f"{problem}; trying the checkpoint before it")
    return None


def save(
    model_dir: Path,
    step: int,
    variables: Sequence[Any],
    configuration: Mapping[str, Any],
    progress: Mapping[str, Any],
) -> None:
    """Writes a checkpoint, then deletes the earlier ones but the last."""
    record = json.dumps({"configuration": configuration, "progress": progress})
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
