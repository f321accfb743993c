"""A copy, so that a user's in-place changes can't corrupt a tensor saved for the backward pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from keras import ops

from keras_fastnorm.ops.base import Op


@dataclass(frozen=True, kw_only=True)
class Copy(Op):
    name = "copy"

    def reference(self, x: Any) -> Sequence[Any]:
        return [ops.copy(x)]
