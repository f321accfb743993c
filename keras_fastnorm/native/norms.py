"""The requests of norms and activations."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from keras import ops

from keras_fastnorm.native.requests import SUM, Binding, Output, Request, Run, Upstream
from keras_fastnorm.ops.epilogue import LINEAR, RELU, Activation
from keras_fastnorm.ops.producer import Produced, SampleNorm
from keras_fastnorm.ops.tensors import read, sizes_of


@dataclass(frozen=True)
class Normalization:
    """Of x; the mean, variance, gamma and beta in float32; and perhaps a residual."""

    axis: int
    epsilon: float
    activation: Activation
    batch_statistics: bool  # whether the gradient is to cover the mean's and variance's too
    remade: bool = False  # as in `Epilogue`
    name = "norm"

    @property
    def numbers(self) -> tuple[float, ...]:
        flags = self.batch_statistics, self.keeps_output
        return self.axis, self.epsilon, self.activation.parameter, *flags

    @property
    def text(self) -> str:
        return self.activation.name

    @property
    def keeps_output(self) -> bool:
        """In place of a residual: ReLU's output gives its slope, and the next layer keeps that."""
        return self.activation == RELU and not self.remade

    def moments(self, x: Any) -> Request:
        return Request(self, "moments", (x,), (Output((x.shape[self.axis],), "float32"),) * 2)

    def forward(self, *operands: Any) -> Request:
        return Request(self, self.name, operands, (Output(sizes_of(operands[0])),))

    def keep(self, operands: Any, outputs: Any, needed: Sequence[bool]) -> Sequence[Any]:
        if len(operands) == 5 or operands[5] is None or self.activation == LINEAR:
            return operands[:5]
        return *operands[:5], outputs[0] if self.keeps_output else operands[5]

    def gradients(self, kept: Any, dy: Any) -> Request:
        """dx, dgamma and dbeta; and the residual's gradient, unless that is dy."""
        x, saved = kept[0], kept[5:]
        whole, vector = Output(sizes_of(x)), Output((x.shape[self.axis],), "float32")
        outputs = (whole, vector, vector, *[whole] * len(saved))
        # With no activation, dy may be a residual's gradient too.
        overwrites = () if self.activation == LINEAR else ((5, 3 if saved else 0),)
        return Request(self, "norm_backward", (*kept[:5], dy, *saved), outputs, None, overwrites)

    def backward(self, run: Run, kept: Any, up: Upstream) -> Sequence[Any]:
        dx, dgamma, dbeta, *dresidual = run(self.gradients(kept, up.dy))
        dmean = dvariance = None
        if any(up.needed[1:3]) and not self.batch_statistics:
            gamma, inverse = kept[3], ops.rsqrt(kept[2] + self.epsilon)
            dmean, dvariance = -dbeta * gamma * inverse, -0.5 * dgamma * gamma * inverse**2
        return dx, dmean, dvariance, dgamma, dbeta, *(dresidual or [up.dy])


@dataclass(frozen=True)
class Activating:
    activation: Activation
    name = "activate"

    @property
    def numbers(self) -> tuple[float, ...]:
        return (self.activation.parameter,)

    @property
    def text(self) -> str:
        return self.activation.name

    def forward(self, *operands: Any) -> Request:
        return Request(self, self.name, operands, (Output(sizes_of(operands[0])),))

    def keep(self, operands: Any, outputs: Any, needed: Sequence[bool]) -> Sequence[Any]:
        return operands[:1]

    def gradient(self, x: Any, dy: Any) -> Request:
        """y may stand in for x, where it tells the slope."""
        return Request(self, "activate_backward", (x, dy), (Output(sizes_of(x)),), None, ((1, 0),))

    def backward(self, run: Run, kept: Any, up: Upstream) -> Sequence[Any]:
        return run(self.gradient(kept[0], up.dy))


@dataclass(frozen=True)
class SampleNormalization:
    """Of x, gamma and beta in float32, a residual and an addend."""

    groups: int
    centered: bool
    epsilon: float
    activation: Activation
    name = "sample_norm"

    @property
    def numbers(self) -> tuple[float, ...]:
        return self.groups, self.centered, self.epsilon, self.activation.parameter

    @property
    def text(self) -> str:
        return self.activation.name

    def forward(self, *operands: Any) -> Request:
        x, gamma, *_, addend = operands
        sizes = sizes_of(x)
        count = sizes[0] * self.groups if self.groups else math.prod(sizes[: -len(gamma.shape)])
        outputs = Output(sizes), Output((count, 2), "float32"), Output(sizes)
        return Request(self, self.name, operands, outputs[: SUM if addend is None else None])

    def keep(self, operands: Any, outputs: Any, needed: Sequence[bool]) -> Sequence[Any]:
        x, gamma, beta, residual, addend = operands
        residual = None if self.activation == LINEAR else residual
        return x if addend is None else outputs[SUM], gamma, beta, residual, outputs[1]

    def backward(self, run: Run, kept: Any, up: Upstream) -> Sequence[Any]:
        whole, vector = Output(up.shape), Output(tuple(kept[1].shape), "float32")
        outputs = (whole, vector, vector, *[whole] * (kept[3] is not None))
        request = Request(self, "sample_norm_backward", (*kept, up.dy, up.skip), outputs)
        dx, dgamma, dbeta, *dresidual = run(request)
        return dx, dgamma, dbeta, dresidual[0] if dresidual else up.dy, dx


def normalize_samples(binding: Binding, norm: SampleNorm) -> Produced:
    gamma = ops.ones(norm.shape, "float32") if norm.gamma is None else read(norm.gamma, "float32")
    beta = ops.zeros(norm.shape, "float32") if norm.beta is None else read(norm.beta, "float32")
    function = SampleNormalization(norm.groups, norm.centered, norm.epsilon, norm.activation)
    operands = norm.x, gamma, beta, norm.residual, norm.other
    outputs, passed = binding.call(function, operands, None, norm.passes_on, norm.other is not None)
    return Produced(outputs[0], passed)
