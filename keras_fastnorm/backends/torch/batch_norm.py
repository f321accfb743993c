"""Batch normalization by PyTorch's fused op, which is cuDNN's on a GPU."""

import math
from collections.abc import Callable
from typing import Any

import torch

from keras_fastnorm.backends.torch import batch_norm_cpu, compat
from keras_fastnorm.backends.torch.moving_average import InverseDeviation
from keras_fastnorm.graph.types import Node
from keras_fastnorm.ops.base import filled
from keras_fastnorm.ops.batch_norm import BatchNorm
from keras_fastnorm.ops.kernels import Context


def unsupported(node: Node, _: Context) -> str:
    op, x, gamma = node.op, node.inputs[0], node.inputs[3]
    if op.synchronized:
        return "synchronized across replicas"
    count = math.prod(n if isinstance(n, int) else 2 for n in x.shape)
    too_few = count <= (gamma.shape[0] if op.training else 0)
    return "fewer elements than PyTorch's kernel takes" if too_few else ""


def forward(op: BatchNorm, x: Any, *others: Any) -> list[Any]:
    mean, variance, gamma, beta, residual = others
    folds = op.training and batch_norm_cpu.suits(x, op.axis)
    to_kernel, back = (lambda x: x, lambda y: y) if folds else _views(x.ndim, op.axis)
    if op.training:
        y, *statistics = _train(to_kernel(x), gamma, beta, op.epsilon, folds)
    else:
        frozen = mean.detach(), variance.detach()
        y, statistics = compat.batch_norm(to_kernel(x), gamma, beta, *frozen, op.epsilon)[0], []
    z = y if residual is None else y.add_(to_kernel(residual))
    if op.activation.name != "linear":
        z = z.relu_() if op.activation.name == "relu" else op.activation(z)
    return [back(z), *statistics]


def _views(rank: int, axis: int) -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
    """Functions that view a tensor with channels on axis 1, and back. Neither moves data."""
    if rank == 3 and axis == 2:  # PyTorch has no channels-last format for this rank
        return lambda x: x.unsqueeze(2).movedim(3, 1), lambda y: y.movedim(1, 3).squeeze(2)
    if rank == 1:
        return lambda x: x.unsqueeze(0), lambda y: y.squeeze(0)
    return lambda x: x.movedim(axis, 1), lambda y: y.movedim(1, axis)


def _train(x: Any, gamma: Any, beta: Any, epsilon: float, folds: bool) -> tuple[Any, Any, Any]:
    def run(x: Any) -> Any:
        if folds:
            return batch_norm_cpu.Train.apply(x, gamma, beta, epsilon)
        y, mean, inverse = compat.batch_norm(x, gamma, beta, None, None, epsilon)
        return y, mean, InverseDeviation(inverse, epsilon)

    y, mean, variance = run(x)
    if batch_norm_cpu.needs_care(x):
        inverse = (variance + epsilon).rsqrt() if folds else variance.values
        if batch_norm_cpu.is_too_far(mean, inverse):
            y, drift, variance = run(
                x - mean.detach().view(-1, *[1] * (0 if folds else x.ndim - 2))
            )
            mean = mean + drift
    return y, mean, variance


class _CancelledBiases(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *vectors: Any) -> tuple[Any, ...]:
        ctx.set_materialize_grads(False)
        return tuple([beta.view_as(beta) for beta in vectors[: len(vectors) // 2]])

    @staticmethod
    def backward(ctx: Any, *dbetas: Any) -> tuple[Any, ...]:
        given = [dbeta for dbeta in dbetas if dbeta is not None]
        sizes = [dbeta.shape[0] for dbeta in given]
        # `.data` gives each slice its own version counter, so changing one doesn't flag the others.
        zeros = [part.data for part in given[0].new_zeros(sum(sizes)).split(sizes)] if given else []
        return *dbetas, *filled(dbetas, zeros)


def cancelled_biases(op: Any, *vectors: Any) -> Any:
    return _CancelledBiases.apply(*vectors)
