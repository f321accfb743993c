"""Batch normalization by PyTorch's fused op, which is cuDNN's on a GPU."""

import math
from collections.abc import Callable
from typing import Any

import torch

from keras_fastnorm.backends.torch import moving, norm_cpu
from keras_fastnorm.compat import keras_api
from keras_fastnorm.ops.epilogue import LINEAR, RELU
from keras_fastnorm.ops.kernels import Context
from keras_fastnorm.ops.norm import Norm, Normalized, replicas_obstacle


def obstacle(norm: Norm, context: Context) -> str:
    """Why the op can't run this norm, or an empty string."""
    if reason := replicas_obstacle(norm, context):
        return reason
    if math.prod(norm.x.shape) <= (norm.channels if norm.batch_statistics else 0):
        return "fewer elements than PyTorch's kernel takes"
    return ""


def forward(norm: Norm) -> Normalized:
    folds = norm.batch_statistics and norm_cpu.suits(norm.x, norm.axis)
    to_kernel, back = (lambda x: x, lambda y: y) if folds else _views(norm)
    gamma, beta = keras_api.values_of((norm.gamma, norm.beta))
    if gamma is None or beta is None or not gamma.dtype == beta.dtype == torch.float32:
        gamma, beta = norm.affine("float32")
    if norm.batch_statistics:
        y = _train(norm, to_kernel(norm.x), gamma, beta, folds)
    else:
        x = norm.x if norm.bias is None else norm.x + norm.bias.to(norm.x.dtype)
        # A copy, since the backward pass reads them, and a shared layer may have moved them.
        values = torch.stack(keras_api.values_of((norm.moving_mean, norm.moving_variance)))
        mean, variance = values.detach().float().unbind()
        y = _batch_norm(to_kernel(x), gamma, beta, mean, variance, False, float(norm.epsilon))
    residual, activation = norm.epilogue.residual, norm.epilogue.activation
    z = y if residual is None else y.add_(to_kernel(residual))
    if activation.name != LINEAR.name:
        z = z.relu_() if activation.name == RELU.name else activation(z)
    return Normalized(back(z))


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
    if x.is_cpu:  # where there is nothing to choose from
        return torch.native_batch_norm(x, gamma, beta, mean, variance, training, 1.0, epsilon)[0]
    cudnn = torch.backends.cudnn.enabled
    return torch.batch_norm(x, gamma, beta, mean, variance, training, 1.0, epsilon, cudnn)


def _train(norm: Norm, x: Any, gamma: Any, beta: Any, folds: bool) -> Any:
    epsilon, channels = float(norm.epsilon), gamma.shape[0]
    # With a momentum of 1, the op leaves the batch's statistics in the first two.
    mean, variance, spare = moving.zeros(norm, channels)
    if norm.bias is not None:
        beta = _Cancelled.apply(beta, norm.bias, spare)

    def run(x: Any, mean: Any, variance: Any) -> Any:
        if folds:
            return norm_cpu.Train.apply(x, gamma, beta, epsilon)
        return _batch_norm(x, gamma, beta, mean, variance, True, epsilon), mean, variance

    y, mean, variance = run(x, mean, variance)
    if norm_cpu.is_too_far(x, mean, variance, epsilon):
        centered = x - mean.view(-1, *[1] * (0 if folds else x.ndim - 2))
        y, drift, variance = run(centered, torch.zeros_like(mean), torch.zeros_like(mean))
        mean = mean + drift
    less_bessel = 1.0 if folds else 1 - channels / x.numel()
    moving.update(norm, mean, variance, less_bessel)
    return y


class _Cancelled(torch.autograd.Function):
    """Gives beta, and a zero gradient to a bias, which the batch's mean takes out again."""

    @staticmethod
    def forward(ctx: Any, beta: Any, bias: Any, zeros: Any) -> Any:
        # `data`, or autograd would take a change of the gradient for one of its neighbours.
        ctx.spare_zeros = [zeros.data]
        return beta.view_as(beta)

    @staticmethod
    def backward(ctx: Any, dbeta: Any) -> tuple[Any, ...]:
        zeros = ctx.spare_zeros.pop() if ctx.spare_zeros else torch.zeros_like(dbeta)
        return dbeta, zeros, None
