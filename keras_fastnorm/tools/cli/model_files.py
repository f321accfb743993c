"""Loads a user's `.keras` file, with the code that its custom layers need."""

import importlib
import re
import runpy
from collections.abc import Sequence
from typing import Any

import keras


def load(path: str, imports: Sequence[str]) -> keras.Model:
    custom = {name: value for module in imports for name, value in _defined_in(module).items()}
    try:
        return keras.saving.load_model(path, custom, compile=False)
    except (TypeError, ValueError) as error:
        # Keras' message holds the model's whole config.
        missing = re.search(
            r"Could not (?:locate \w+|interpret [\w ]+identifier:) '?([\w.>]+)", str(error)
        )
        if missing is None:
            raise
        raise ValueError(
            f"{path} needs {missing[1]}, which is not Keras' own. Pass --import=MODULE, with the "
            "module or the .py file that defines it."
        ) from error


def _defined_in(module: str) -> dict[str, Any]:
    """A module's own classes and functions, as custom objects, so none needs registering."""
    is_file = module.endswith(".py")
    try:
        names = runpy.run_path(module) if is_file else vars(importlib.import_module(module))
    except Exception as error:  # the user's code may raise anything
        raise ValueError(f"--import={module} failed: {type(error).__name__}: {error}") from error
    own = names["__name__"]
    return {
        name: value
        for name, value in names.items()
        if callable(value) and str(getattr(value, "__module__", "")).startswith(own)
    }
