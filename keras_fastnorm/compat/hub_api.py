"""Functions of KerasHub's that we know, checked on 0.32. It is never imported."""

from typing import Any


def is_gelu(function: Any) -> bool:
    """Whether it is the approximate GELU that KerasHub gives its dense layers."""
    return _is(function, "keras_utils", "gelu_approximate")


def is_input_check(function: Any) -> bool:
    """Whether it is a KerasHub task's `__call__`, which only adds a check for strings."""
    return _is(function, "pipeline_model", "__call__")


def _is(function: Any, module: str, name: str) -> bool:
    own = getattr(function, "__globals__", {}).get("__name__")
    return own == f"keras_hub.src.utils.{module}" and function.__name__ == name


def takes_batches_as_they_are(model: Any) -> bool:
    """Whether it is a task whose `predict_on_batch` has no preprocessor to apply."""
    is_hubs = type(model).predict_on_batch.__module__ == "keras_hub.src.utils.pipeline_model"
    return is_hubs and model.preprocessor is None
