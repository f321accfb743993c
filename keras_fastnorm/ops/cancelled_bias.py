"""The biases of convolutions whose outputs go into batch norms in training."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from keras_fastnorm.ops.base import Op, Output


@dataclass(frozen=True, kw_only=True)
class CancelledBiases(Op):
    """Inputs: the norms' betas, and then the biases. Returns the betas unchanged.

    Subtracting the batch's mean cancels a bias, so the convolution needn't add it. This op keeps
    each bias in the graph, so that its gradient is zero and not None.
    """

    name = "cancelled_biases"

    def outputs(self, shape: Any, *others: Any) -> tuple[Output, ...]:
        return tuple(Output(bias.shape) for bias in others[len(others) // 2 :])

    def reference(self, *vectors: Any) -> Sequence[Any]:
        count = len(vectors) // 2
        return [beta + 0 * bias for beta, bias in zip(vectors, vectors[count:], strict=False)]
