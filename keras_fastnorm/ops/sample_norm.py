"""Layer, RMS and group normalization: the norms that go by each sample's own statistics."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from keras import layers, ops

from keras_fastnorm.graph.types import Value
from keras_fastnorm.ops.base import Attributes, Launch, Op, Output, Pullback, Run, Upstream, plus
from keras_fastnorm.ops.builder import Builder, Reader
from keras_fastnorm.ops.fill import vector
from keras_fastnorm.ops.tensors import dtype_of, is_number, read, sizes_of
from keras_fastnorm.ops.windows import UNUSUAL


@dataclass(frozen=True, kw_only=True)
class SampleNorm(Op):
    """`activation(normalize(x + addend) * gamma + beta + residual)`.

    Inputs: x, gamma, beta, the residual and the addend. Outputs: y, the statistics, and with an
    addend `x + addend`. That sum is then the tensor that `accumulates` passes on, in place of x.
    """

    name = "sample_norm"
    can_accumulate = True

    groups: int  # of channels; 0 for a layer or RMS norm, over gamma's axes
    centered: bool
    epsilon: float
    adds_first: bool = False

    @property
    def returns_x(self) -> bool:
        return self.accumulates and not self.adds_first

    def outputs(self, shape: Any, *others: Any) -> tuple[Output, ...]:
        counts = [shape[0], self.groups] if self.groups else shape[: -len(others[0].shape)]
        is_symbolic = any([n.__class__ is str for n in counts])
        count = "*".join(map(str, counts)) if is_symbolic else math.prod(list(counts))
        outputs = Output(shape), Output((count, 2), "float32")
        return (*outputs, Output(shape)) if self.adds_first else outputs

    def reference(self, x: Any, gamma: Any, beta: Any, *others: Any) -> Sequence[Any]:
        residual, addend = others
        total, sizes, width = plus(x, addend), sizes_of(x), math.prod(gamma.shape)
        if self.groups:
            shape = (sizes[0], math.prod(sizes[1:-1]), self.groups, width // self.groups)
        else:
            shape = (math.prod(sizes[: -len(gamma.shape)]), 1, 1, width)
        runs = ops.reshape(read(total, "float32"), shape)
        mean = ops.mean(runs, (1, 3), keepdims=True)
        runs, mean = (runs - mean, mean) if self.centered else (runs, ops.zeros_like(mean))
        variance = ops.mean(ops.square(runs), (1, 3), keepdims=True)
        inverse = ops.rsqrt(variance + self.epsilon)
        z = ops.reshape(runs * inverse, sizes) * gamma + beta
        y = self.activation(z if residual is None else z + read(residual, "float32"))
        statistics = ops.stack([mean, variance if self.groups else inverse], -1)
        outputs = read(y, dtype_of(x)), ops.stop_gradient(ops.reshape(statistics, (-1, 2)))
        return outputs if addend is None else (*outputs, total)

    def attributes(self) -> Attributes:
        own = ("groups", self.groups), ("centered", self.centered), ("epsilon", self.epsilon)
        return *own, *self.activation.attributes()

    def saved(self, inputs: Any, outputs: Any, needed: Sequence[bool]) -> Sequence[Any]:
        x, gamma, beta, residual, addend = inputs
        residual = None if self.activation.name == "linear" else residual
        return x if addend is None else outputs[2], gamma, beta, residual, outputs[1]

    def backward(self, run: Run, saved: Any, up: Upstream) -> Sequence[Any]:
        whole, weight = Output(up.shape), Output(tuple(saved[1].shape), "float32")
        outputs = (whole, weight, weight, *[whole] * (saved[3] is not None))
        launch = Launch(self, "sample_norm_backward", (*saved, up.dy, up.skip), outputs)
        dx, dgamma, dbeta, *dresidual = run(launch)
        return dx, dgamma, dbeta, dresidual[0] if dresidual else up.dy, dx

    def sample_norm_backward(self, pullback: Pullback, shapes: Any, *inputs: Any) -> Any:
        x, gamma, beta, residual, _, dy, skip = inputs

        def forward(x: Any, gamma: Any, beta: Any, residual: Any = None) -> Any:
            return self.reference(x, gamma, beta, residual, None)[0]

        dx, *others = pullback(forward, [x, gamma, beta, *[residual] * (residual is not None)], dy)
        return plus(dx, skip), *others


def _read(builder: Builder, layer: Any, x: Value) -> Value | str:
    axes = layer.axis if isinstance(layer.axis, list | tuple) else [layer.axis]
    rank, groups, centered = len(x.shape), 0, type(layer) is not layers.RMSNormalization
    last = list(range(rank - len(axes), rank))
    if not axes or rank <= len(axes) or sorted([a + rank * (a < 0) for a in axes]) != last:
        return "no kernel for axes other than the last"
    shape = x.shape[-len(axes) :]
    if not all([isinstance(n, int) and n > 0 for n in shape]) or not is_number(layer.epsilon):
        return UNUSUAL
    if type(layer) is layers.GroupNormalization:
        groups = layer.groups
        gamma, beta = layer.gamma if layer.scale else None, layer.beta if layer.center else None
        if not isinstance(groups, int) or groups < 1 or shape[-1] % groups:
            return UNUSUAL
    else:
        gamma, beta = (layer.gamma, layer.beta) if centered else (layer.scale, None)
    fits = all([weight is None or tuple(weight.shape) == shape for weight in (gamma, beta)])
    if not fits or getattr(layer, "rms_scaling", False):
        return UNUSUAL
    weights = vector(builder, gamma, shape, 1.0), vector(builder, beta, shape, 0.0)
    op = SampleNorm(groups=groups, centered=centered, epsilon=float(layer.epsilon))
    return builder.add(op, x, *weights, None, None)[0]


READERS: dict[type, Reader] = dict.fromkeys(
    (layers.LayerNormalization, layers.GroupNormalization, layers.RMSNormalization), _read
)
