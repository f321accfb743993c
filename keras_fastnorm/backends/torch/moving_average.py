"""The moving statistics' update, for many norms in the same few ops."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from keras_fastnorm.backends.torch import compat
from keras_fastnorm.compat import keras_api
from keras_fastnorm.ops import moving_average
from keras_fastnorm.ops.moving_average import MovingAverage, Update


class InverseDeviation(NamedTuple):
    """1 / sqrt(variance + epsilon), from PyTorch's norm. `variances` converts many at once."""

    values: Any
    epsilon: float


def variances(given: Sequence[Any]) -> list[Any]:
    inverses = [each for each in given if each.__class__ is InverseDeviation]
    if not inverses:
        return list(given)
    found = compat.foreach.pow([each.values for each in inverses], -2.0)
    compat.foreach.sub_(found, [each.epsilon for each in inverses])
    compat.foreach.abs_(found)  # rounding can make a constant channel's variance negative
    rest = iter(found)
    return [next(rest) if each.__class__ is InverseDeviation else each for each in given]


@torch.no_grad()
def forward(op: MovingAverage, *inputs: Any) -> Sequence[Any]:
    alike: dict[Any, list[Update]] = collections.defaultdict(list)
    for each in moving_average.updates(inputs):
        momentum = each.layer.momentum
        alike[momentum if momentum.__class__ is float else id(momentum), each.mean.device] += [each]
    for group in alike.values():
        _move(group)
    return ()


def _move(group: list[Update]) -> None:
    """Updates the moving statistics, in each channel whose batch statistics are finite."""
    variables = [each.layer.moving_mean for each in group]
    variables += [each.layer.moving_variance for each in group]
    values, means = keras_api.values_of(variables), [each.mean for each in group]
    if biased := [index for index, each in enumerate(group) if each.bias is not None]:
        sums = compat.foreach.add([means[i] for i in biased], [group[i].bias for i in biased])
        for index, mean in zip(biased, sums, strict=True):
            means[index] = mean
    batch = torch.cat([*means, *variances([each.variance for each in group])]).view(2, -1)
    old, (momentum,) = torch.cat(values).view(2, -1), keras_api.values_of([group[0].layer.momentum])
    moved = torch.lerp(old.float(), batch, 1.0 - momentum)
    new = torch.where(batch.abs().sum(0) < torch.inf, moved, old).view(-1)
    parts = new.split([value.shape[0] for value in values])
    if keras_api.in_stateless_scope() or torch.compiler.is_compiling() or compat.is_transformed():
        for variable, part in zip(variables, parts, strict=True):
            variable.assign(part)
    else:
        compat.foreach.copy_(values, parts)
