"""One-line errors and warnings."""

import sys


class RunError(Exception):
    """A fault that the user can mend. It is shown as one line, with no traceback."""


def warn(message: str) -> None:
    _show("warning", message)


def error(message: str) -> None:
    _show("error", message)


def _show(level: str, message: str) -> None:
    # A single write keeps the lines of the decoding threads apart.
    sys.stderr.write(f"{level}: {' '.join(message.splitlines())}\n")
