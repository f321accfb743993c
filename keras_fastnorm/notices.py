"""What the package tells its user."""

import logging
import sys
import warnings

XLA_ON_A_GPU = (
    "Under XLA, which Keras turns on for a GPU, norms and updates are plain ops that it fuses. "
    "With jit_compile=False they would run on cuDNN's norm, with its persistent mode, and on fused "
    "updates. `python -m keras_fastnorm bench --mode=all` tells which is faster."
)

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
