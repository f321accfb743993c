"""The one place that decides whether work runs native, framework or portable."""

import os
from typing import Any, Literal, NamedTuple

import keras

from keras_fastnorm.compat import keras_api

VARIABLE = "KERAS_FASTNORM_ROUTE"
Name = Literal["native", "framework", "portable"]


class Route(NamedTuple):
    name: Name
    reason: str = ""  # why it is not the best one for this backend and device

    def __str__(self) -> str:
        return f"{self.name} ({self.reason})" if self.reason else self.name


def forced() -> str:
    value = os.environ.get(VARIABLE) or "auto"
    if value not in ("auto", "native", "framework", "portable"):
        raise ValueError(
            f"Expected {VARIABLE} to be auto, native, framework or portable. Received: {value!r}"
        )
    return value


def choose(tensor: Any = None, *, training: bool = True) -> Route:
    """The route for work on `tensor`, here and now.

    Forcing a route never puts an op where it can't run: under XLA, or in an export.
    """
    wanted = forced()
    if wanted == "portable":
        return Route("portable", f"{VARIABLE}=portable")
    backend = keras.backend.backend()
    if wanted == "native" and backend != "tensorflow":
        raise ValueError(f"{VARIABLE}=native needs the TensorFlow backend. Received: {backend}")
    if backend == "torch":
        compiling = keras_api.in_torch_compile()
        return Route("portable", "compiled by torch.compile") if compiling else Route("framework")
    if backend != "tensorflow":
        return Route("portable", f"the {backend} backend")

    from keras_fastnorm.ops import library, tf_context

    if reason := tf_context.needs_plain_ops(training):
        return Route("portable", reason)
    if wanted == "framework":
        return Route("framework", f"{VARIABLE}=framework")
    if wanted == "native":
        library.require()
        return Route("native")
    if not tf_context.on_cpu(tensor):
        return Route("framework")
    problem = library.load()
    return Route("framework", problem) if isinstance(problem, str) else Route("native")
