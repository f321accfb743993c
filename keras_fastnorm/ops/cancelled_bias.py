"""The biases of convolutions whose outputs go into batch norms in training."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from keras_fastnorm.ops.base import Op, Output


@dataclass(frozen=True, kw_only=True)
class CancelledBiases(Op):
    """Of the norms' betas, and then the biases. It gives the betas.

    The batch's mean takes a bias out again, so it needn't be added. This gives it its gradient,
    which is zero.
    """

    name = "cancelled_biases"

    def outputs(self, shape: Any, *others: Any) -> tuple[Output, ...]:
        return tuple(Output(bias.shape) for bias in others[len(others) // 2 :])

    def reference(self, *vectors: Any) -> Sequence[Any]:
        count = len(vectors) // 2
        return [beta + 0 * bias for beta, bias in zip(vectors, vectors[count:], strict=False)]
