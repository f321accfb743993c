"""The moving statistics' update, for many norms in the same few ops."""

import collections
from typing import Any, NamedTuple

import torch

from keras_fastnorm.backends.torch import compat
from keras_fastnorm.compat import keras_api
from keras_fastnorm.ops.norm import Norm
from keras_fastnorm.ops.tensors import is_number

_BLOCK = 32768  # zeros that are made at once


class _Update(NamedTuple):
    variables: tuple[Any, Any]
    momentum: Any
    mean: Any
    bias: Any  # what the mean lacks, or None
    variance: Any
    correction: float  # what the variance must be multiplied by


class Backlog:
    """The updates of one run through a graph."""

    def __init__(self) -> None:
        self.updates: dict[int, _Update] = {}
        self._zeros: Any = None

    def zeros(self, count: int, device: torch.device) -> Any:
        """Three float32 vectors that no one else has been given."""
        size = -(-count // 4) * 4  # so that each starts on 16 bytes
        spare = self._zeros
        if spare is None or spare.shape[0] < 3 * size or spare.device != device:
            spare = torch.zeros(max(_BLOCK, 3 * size), dtype=torch.float32, device=device)
        self._zeros = spare[3 * size :]
        return [spare[start : start + count] for start in (0, size, 2 * size)]

    def holds(self, moving_mean: Any) -> bool:
        return id(moving_mean) in self.updates

    def settle(self) -> None:
        updates, self.updates = self.updates, {}
        alike = collections.defaultdict(list)
        for each in updates.values():
            alike[each.momentum, each.mean.device].append(each)
        for group in alike.values():
            _move(group)


def zeros(norm: Norm, count: int) -> Any:
    if norm.backlog is not None:
        return norm.backlog.zeros(count, norm.x.device)
    return torch.zeros((3, count), dtype=torch.float32, device=norm.x.device).unbind()


def update(norm: Norm, mean: Any, variance: Any, correction: float) -> None:
    """Now, or with the rest of the norm's backlog."""
    variables = norm.moving_mean, norm.moving_variance
    pending = _Update(variables, norm.momentum, mean, norm.bias, variance, correction)
    if norm.backlog is None or not is_number(norm.momentum):
        _move([pending])
    else:
        norm.backlog.updates[id(norm.moving_mean)] = pending


@torch.no_grad()
def _move(group: list[_Update]) -> None:
    """Moves each channel whose statistics are finite."""
    variables = [each.variables[which] for which in (0, 1) for each in group]
    values = keras_api.values_of(variables)
    # Not in place: the backward pass has saved these.
    variances = compat.foreach.mul([u.variance for u in group], [u.correction for u in group])
    means = [each.mean for each in group]
    if biased := [index for index, each in enumerate(group) if each.bias is not None]:
        sums = compat.foreach.add([means[i] for i in biased], [group[i].bias for i in biased])
        for index, mean in zip(biased, sums, strict=True):
            means[index] = mean
    batch, old = torch.cat([*means, *variances]).view(2, -1), torch.cat(values).view(2, -1)
    (momentum,) = keras_api.values_of([group[0].momentum])
    moved = torch.lerp(old.float(), batch, 1.0 - momentum)
    new = torch.where(batch.norm(1, 0) < torch.inf, moved, old).view(-1)
    parts = new.split([value.shape[0] for value in values])
    if keras_api.in_stateless_scope() or compat.is_transformed():
        for variable, part in zip(variables, parts, strict=True):
            variable.assign(part)
    else:
        compat.foreach.copy_(values, parts)
