"""The Triton route's kernel for each op."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from keras_fastnorm.backends.torch import functions
from keras_fastnorm.backends.torch.triton import norm_launches, sample_norm_launches
from keras_fastnorm.ops.base import Attributes
from keras_fastnorm.ops.batch_norm import BatchNorm

_LAUNCHES: dict[str, Any] = {
    "batch_norm": norm_launches.forward,
    "batch_norm_backward": norm_launches.backward,
    "sample_norm": functools.partial(sample_norm_launches.run, True),
    "sample_norm_backward": functools.partial(sample_norm_launches.run, False),
}


def call(name: str, inputs: Sequence[Any], outputs: Sequence[Any], attributes: Attributes) -> None:
    """Runs a Triton kernel by its name, and writes into `outputs`, as `binding.call` does."""
    _LAUNCHES[name](inputs, outputs, dict(attributes))


apply = functools.partial(functions.apply, functions.runs_of("triton", call))


def batch_norm(op: BatchNorm, x: Any, *others: Any) -> Sequence[Any]:
    if op.axis == x.ndim - 1:
        return apply(op, x, *others)
    x, residual = (t if t is None else t.movedim(op.axis, -1) for t in (x, others[-1]))
    y, *statistics = apply(replace(op, axis=x.ndim - 1), x, *others[:-1], residual)
    return y.movedim(-1, op.axis), *statistics
