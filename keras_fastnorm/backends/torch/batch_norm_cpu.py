"""PyTorch's fused training norm for float32 channels last on a CPU, with shorter sums.

PyTorch's kernels add up a batch's rows one by one in float32, which on large batches loses two
digits more than stock Keras. We view the same memory as fewer, wider rows, so the kernels give many
short sums for each channel, and we merge those in float64.
"""

import math
from typing import Any

import torch

from keras_fastnorm.backends.torch import compat

_WIDEST_ROW = 4096  # the kernels' running sums stay in the nearest cache
_MAX_MEAN_IN_DEVIATIONS = 8


def needs_care(x: Any) -> bool:
    return bool(x.is_cpu and x.dtype == torch.float32)


def suits(x: Any, axis: int) -> bool:
    return needs_care(x) and axis == x.ndim - 1 and not compat.is_transformed()


def is_too_far(mean: Any, inverse_deviation: Any) -> bool:
    """Whether x needs centering first: x * scale + offset loses log2(|mean| / deviation) bits."""
    return bool(((mean * inverse_deviation).abs() > _MAX_MEAN_IN_DEVIATIONS).any())


def _folded(x: Any) -> Any:
    channels = x.shape[-1]
    rows = x.numel() // channels
    most = max(min(math.isqrt(rows), max(_WIDEST_ROW // channels, 16)), 1)
    copies = next(count for count in range(most, 0, -1) if rows % count == 0)
    return x.contiguous().view(rows // copies, copies * channels)


class Train(torch.autograd.Function):
    """Gives the output, the batch's mean, and its biased variance."""

    @staticmethod
    def forward(ctx: Any, x: Any, gamma: Any, beta: Any, epsilon: float) -> tuple[Any, Any, Any]:
        parts = torch.batch_norm_update_stats(_folded(x), None, None, 0.0)
        means, variances = (part.view(-1, len(gamma)).double() for part in parts)
        mean = means.mean(0)
        variance = (variances + (means - mean).square()).mean(0)
        inverse = (variance + epsilon).rsqrt()
        scale = gamma * inverse
        y = torch.addcmul((beta - mean * scale).float(), x, scale.float())
        mean, variance = mean.float(), variance.float()
        ctx.save_for_backward(x, gamma, mean, inverse.float())
        ctx.mark_non_differentiable(mean, variance)
        ctx.epsilon = epsilon
        return y, mean, variance

    @staticmethod
    def backward(ctx: Any, dy: Any, *_: Any) -> tuple[Any, ...]:
        x, gamma, mean, inverse = ctx.saved_tensors
        channels = len(gamma)

        def kernel(dy: Any, x: Any, with_dx: bool) -> Any:
            weight, center, spread = (
                v.repeat(x.shape[1] // channels) for v in (gamma, mean, inverse)
            )
            return torch.ops.aten.native_batch_norm_backward(
                dy, x, weight, None, None, center, spread, True, ctx.epsilon, [with_dx, True, True]
            )

        if torch.is_grad_enabled():  # PyTorch can differentiate its own backward pass
            dx, dgamma, dbeta = kernel(dy.reshape(-1, channels), x.reshape(-1, channels), True)
            return dx.view(x.shape), dgamma, dbeta, None
        parts = kernel(_folded(dy), _folded(x), False)[1:]
        dgamma, dbeta = (part.view(-1, channels).double().sum(0) for part in parts)
        scale, share = gamma * inverse, -channels / x.numel()
        slope = share * dgamma * scale * inverse
        offset = share * dbeta * scale - mean * slope
        dx = torch.addcmul(offset.float(), x, slope.float()).addcmul_(dy, scale)
        return dx, dgamma.float(), dbeta.float(), None
