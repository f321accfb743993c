"""One-line errors and warnings."""

import signal
import sys
from pathlib import Path


class RunError(Exception):
    """A fault that the user can mend. It is shown as one line, with no traceback."""


class Stopped(Exception):
    """A signal has stopped the run, after a checkpoint was saved."""

    def __init__(self, received: signal.Signals, step: int, model_dir: Path) -> None:
        super().__init__(
            f"{received.name}: saved step {step}; resume with the same flags and "
            f"--model_dir={model_dir}"
        )
        # As a shell reports a signal, so that a scheduler does not take the run for finished.
        self.exit_status = 128 + received


def warn(message: str) -> None:
    _show("warning", message)


def error(message: str) -> None:
    _show("error", message)


def _show(level: str, message: str) -> None:
    # A single write keeps the lines of the decoding threads apart.
    sys.stderr.write(f"{level}: {' '.join(message.splitlines())}\n")
