"""A norm whose statistics are taken, and whose output waits to see what follows it."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import keras

from keras_fastnorm.compat import graph_api
from keras_fastnorm.conversion import followers
from keras_fastnorm.ops.activations import LINEAR, Activation
from keras_fastnorm.ops.norm_spec import Finish, read
from keras_fastnorm.ops.routes import Route


class Outcome(NamedTuple):
    fused_with: tuple[str, ...] = ()
    reason: str = ""  # why no more than that


# What each norm's last call was fused with.
outcomes: weakref.WeakKeyDictionary[keras.Layer, Outcome] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Pending:
    layer: keras.Layer
    x: Any
    finish: Finish
    route: Route
    residual: Any = None
    may_broadcast: bool = False
    activation: Activation | None = None
    reason: str = ""

    def merge(self, operation: Any, others: Sequence[Any], one_batch: bool) -> "Pending":
        """This with `operation` taken in; or, if that can't be, with the reason.

        Args:
            operation: The layer or op that takes the output.
            others: Its other operands.
            one_batch: Whether they come from the same batch as the norm's input.
        """
        dtype, added = self.layer.compute_dtype, self.residual is not None
        verdict = followers.judge(operation, self.x, others, dtype, added)
        if not verdict.add:
            return replace(self, activation=verdict.activation, reason=verdict.reason)
        # Sizes unknown while tracing may turn out to broadcast. Allowing for that is free, but
        # for cuDNN, whose backward kernel needs the promise that they won't.
        shape = graph_api.static_shape(self.x) or ()
        promised = one_batch and self.route.name == "framework" and None not in shape[1:]
        return replace(self, residual=others[0], may_broadcast=None in shape and not promised)

    def grew_from(self, earlier: "Pending") -> bool:
        return self.activation is not None or self.residual is not earlier.residual

    @property
    def outcome(self) -> Outcome:
        parts = ("add",) * (self.residual is not None)
        if self.activation not in (None, LINEAR):
            parts += (str(self.activation),)
        return Outcome(parts, self.reason)

    def output(self) -> Any:
        outcomes[self.layer] = self.outcome
        residual = self.residual
        if residual is not None:
            residual = read(residual, self.layer.compute_dtype)
        return self.finish(residual, self.activation or LINEAR, self.may_broadcast)
