"""What the package tells its user."""

import logging
import sys
import warnings

_warned: set[str] = set()


def warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, stacklevel=3)


def announce(message: str) -> None:
    """Logs a line, and prints it where logging isn't set up to show it."""
    logger = logging.getLogger("keras_fastnorm")
    logger.info(message)
    silenced = logger.level > logging.INFO
    if not silenced and not (logger.isEnabledFor(logging.INFO) and logger.hasHandlers()):
        print(message, file=sys.stderr, flush=True)
