"""The environment variables through which TensorFlow configures cuDNN."""

import os

PERSISTENT = "TF_USE_CUDNN_BATCHNORM_SPATIAL_PERSISTENT"
WORKSPACE = "TF_CUDNN_WORKSPACE_LIMIT_IN_MB"

_ours: dict[str, str] = {}
_persistent_at_first_use: bool | None = None


def exported(name: str) -> bool:
    """Whether the user set this variable, rather than we."""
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


def workspace_mb() -> int | None:
    value = os.environ.get(WORKSPACE, "").strip()
    return int(value) if value.isdigit() else None


def note_use() -> None:
    """TensorFlow reads the persistent mode once, at its first fused norm."""
    global _persistent_at_first_use
    if _persistent_at_first_use is None:
        _persistent_at_first_use = persistent()


def changed_too_late() -> bool:
    return _persistent_at_first_use not in (None, persistent())
