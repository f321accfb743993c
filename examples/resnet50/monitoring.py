"""What a run leaves for TensorBoard: scalars and a profile."""

from collections.abc import Mapping
from pathlib import Path

import tensorflow as tf

_FOLDER = "tensorboard"


class Board:
    """Writes scalars. With no folder it does nothing."""

    def __init__(self, model_dir: Path | None) -> None:
        self._writer = (
            tf.summary.create_file_writer(str(model_dir / _FOLDER)) if model_dir else None
        )

    def write(self, group: str, step: int, figures: Mapping[str, float | None]) -> None:
        if self._writer is None:
            return
        with self._writer.as_default(step):
            for name, value in figures.items():
                if value is not None:
                    tf.summary.scalar(f"{group}/{name}", value)
        self._writer.flush()


class Profiler:
    """Profiles the loops that hold any of `steps`."""

    def __init__(self, model_dir: Path, steps: range) -> None:
        self._folder = model_dir / _FOLDER
        self._steps = steps
        self._running = False

    def before(self, coming: range) -> None:
        wanted = max(coming.start, self._steps.start) < min(coming.stop, self._steps.stop)
        if not wanted:
            self.stop()
        elif not self._running:
            tf.profiler.experimental.start(str(self._folder))
            self._running = True

    def stop(self) -> None:
        if self._running:
            self._running = False
            tf.profiler.experimental.stop()
