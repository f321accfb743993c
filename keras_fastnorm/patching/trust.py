"""Under a Keras newer than we know, what we replace is first checked against what it replaces."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import keras
import numpy as np
from packaging.version import Version

from keras_fastnorm import notices

_NEWEST_KNOWN = Version("3.16.0")
_verdicts: dict[object, bool] = {}


def is_unseen() -> bool:
    return Version(keras.__version__) > _NEWEST_KNOWN


def agrees(key: object, run: Callable[[bool], list[Any]]) -> bool:
    """Whether `run` gives the same arrays with our code as without it. It runs once for a key."""
    if not is_unseen():
        return True
    if key not in _verdicts:
        # A new thread is outside the user's traces, scopes and counters of layers' names.
        with ThreadPoolExecutor(1) as thread:
            _verdicts[key] = thread.submit(_compare, run).result()
    return _verdicts[key]


def difference(what: str) -> str:
    """Warns once that this Keras differs in `what`, and returns that as a reason for `report`."""
    reason = f"Keras {keras.__version__} differs from the releases that we know in {what}"
    notices.warn_once(
        f"{reason}, so its own code runs there. A newer keras_fastnorm may be faster."
    )
    return reason


def _compare(run: Callable[[bool], list[Any]]) -> bool:
    try:
        ours, stock = (map(keras.ops.convert_to_numpy, run(flag)) for flag in (True, False))
        return all(np.allclose(a, b, 1e-4, 1e-5) for a, b in zip(ours, stock, strict=True))
    except Exception:  # any private name may be gone
        return False
