"""Batch normalization by PyTorch's fused op, which is cuDNN's on a GPU."""

import math
from collections.abc import Callable
from typing import Any

import torch

from keras_fastnorm.backends.torch import norm_cpu
from keras_fastnorm.ops.epilogue import RELU
from keras_fastnorm.ops.kernels import Context
from keras_fastnorm.ops.norm import Norm, Normalized, fused_obstacle

# The CPU kernel computes x * scale + offset, which loses log2(|mean| / deviation) bits.
_MAX_MEAN_IN_DEVIATIONS = 8


def obstacle(norm: Norm, context: Context) -> str:
    """Why the op can't run this norm, or an empty string."""
    if reason := fused_obstacle(norm, context):
        return reason
    if norm.batch_statistics and norm.synchronized:
        return "synchronized across replicas"
    if math.prod(norm.x.shape) <= (norm.channels if norm.batch_statistics else 0):
        return "fewer elements than PyTorch's kernel takes"
    return ""


def forward(norm: Norm) -> Normalized:
    folds = norm.batch_statistics and norm_cpu.suits(norm.x, norm.axis)
    to_kernel, back = (lambda x: x, lambda y: y) if folds else _views(norm)
    x = to_kernel(norm.x)
    gamma, beta = norm.affine("float32")
    if norm.batch_statistics:
        y, mean, variance = _train(x, gamma, beta, float(norm.epsilon), folds)
        _update_moving(norm, mean, variance)
    else:
        # Copies, since the backward pass reads them, and a shared layer may have moved them.
        mean, variance = (value.detach().clone() for value in norm.moving("float32"))
        y = _batch_norm(x, gamma, beta, mean, variance, False, float(norm.epsilon))
    residual, activation = norm.epilogue.residual, norm.epilogue.activation
    z = y if residual is None else y.add_(to_kernel(residual))
    return Normalized(back(z.relu_() if activation == RELU else activation(z)))


def _views(norm: Norm) -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
    """To PyTorch's order of axes and back. Channels that are last in memory stay so."""
    if norm.rank == 3 and norm.axis == 2:  # it has no channels-last format for this rank
        return lambda x: x.unsqueeze(2).movedim(3, 1), lambda y: y.movedim(1, 3).squeeze(2)
    if norm.rank == 1:
        return lambda x: x.unsqueeze(0), lambda y: y.squeeze(0)
    return lambda x: x.movedim(norm.axis, 1), lambda y: y.movedim(1, norm.axis)


def _batch_norm(
    x: Any, gamma: Any, beta: Any, mean: Any, variance: Any, training: bool, epsilon: float
) -> Any:
    cudnn = torch.backends.cudnn.enabled
    return torch.batch_norm(x, gamma, beta, mean, variance, training, 1.0, epsilon, cudnn)


def _train(x: Any, gamma: Any, beta: Any, epsilon: float, folds: bool) -> tuple[Any, Any, Any]:
    """The output, the batch's mean, and its biased variance."""

    def run(x: Any) -> Any:
        if folds:
            return norm_cpu.Train.apply(x, gamma, beta, epsilon)
        # With a momentum of 1, the op leaves the batch's statistics in these.
        mean, variance = torch.zeros((2, x.shape[1]), dtype=torch.float32, device=x.device)
        y = _batch_norm(x, gamma, beta, mean, variance, True, epsilon)
        return y, mean, variance * (1 - x.shape[1] / x.numel())  # less Bessel's correction

    y, mean, variance = run(x)
    if x.device.type == "cpu" and x.dtype == torch.float32:
        far = mean.square() > _MAX_MEAN_IN_DEVIATIONS**2 * (variance + epsilon)
        if far.any():
            y, drift, variance = run(x - mean.view(-1, *[1] * (0 if folds else x.ndim - 2)))
            mean = mean + drift
    return y, mean, variance


def _update_moving(norm: Norm, mean: Any, variance: Any) -> None:
    """Moves each channel whose statistics are finite. Each op here is a launch on a GPU."""
    rate = (variance < torch.inf) * (1.0 - norm.momentum)
    pairs = zip((norm.moving_mean, norm.moving_variance), (mean, variance), strict=True)
    for (variable, batch), old in zip(pairs, norm.moving("float32"), strict=True):
        variable.assign(torch.lerp(old.detach(), batch.nan_to_num(0, 0, 0), rate))
