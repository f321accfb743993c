"""The environment variables through which TensorFlow configures cuDNN."""

import os

PERSISTENT = "TF_USE_CUDNN_BATCHNORM_SPATIAL_PERSISTENT"
WORKSPACE = "TF_CUDNN_WORKSPACE_LIMIT_IN_MB"

_ours: dict[str, str] = {}
_at_first_use: dict[str, object] = {}
_asked_for: set[str] = set()  # the variables that a user set by an explicit argument


def exported(name: str) -> bool:
    """Whether the variable's value came from the user's environment, and not from `assign`."""
    return bool(os.environ.get(name)) and os.environ[name] != _ours.get(name)


def assign(name: str, value: str | None) -> None:
    """Sets or unsets a variable, unless the user has exported it."""
    if exported(name):
        return
    if value is None:
        os.environ.pop(name, None)
        _ours.pop(name, None)
    else:
        os.environ[name] = _ours[name] = value


def persistent() -> bool:
    return os.environ.get(PERSISTENT, "").lower() in ("1", "true")


def set_persistent(wanted: bool, by_name: bool) -> None:
    assign(PERSISTENT, "1" if wanted else None)
    (_asked_for.add if by_name else _asked_for.discard)(PERSISTENT)


def persistent_by_default() -> bool:
    """Whether the persistent mode is on only because that is our default."""
    is_on = _at_first_use.get(PERSISTENT, persistent())
    return bool(is_on) and PERSISTENT not in _asked_for and not exported(PERSISTENT)


def workspace_mb() -> int | None:
    value = os.environ.get(WORKSPACE, "").strip()
    return int(value) if value.isdigit() else None


_READERS = {PERSISTENT: persistent, WORKSPACE: workspace_mb}


def note_use(*names: str) -> None:
    """Records the values that TensorFlow reads, once, at its first fused norm or convolution."""
    for name in names:
        _at_first_use.setdefault(name, _READERS[name]())


def changed_too_late(name: str) -> bool:
    now = _READERS[name]()
    return _at_first_use.get(name, now) != now
