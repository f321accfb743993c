"""Norms and convolutions by our own CPU kernels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import keras

from keras_fastnorm.backends.jax import binding, derivatives
from keras_fastnorm.backends.jax.derivatives import Run
from keras_fastnorm.native import library
from keras_fastnorm.native.requests import Convolution, Normalization, conv_obstacle
from keras_fastnorm.ops import moving
from keras_fastnorm.ops.conv import Conv
from keras_fastnorm.ops.kernels import Context
from keras_fastnorm.ops.norm import Norm, Normalized, replicas_obstacle


def obstacle_for_norm(norm: Norm, context: Context) -> str:
    return replicas_obstacle(norm, context) or _obstacle(norm.x)


def obstacle_for_conv(conv: Conv, _: Context) -> str:
    return conv_obstacle(conv, library.require().isa) or _obstacle(conv.x)


def _obstacle(x: Any) -> str:
    if not all(isinstance(size, int) for size in x.shape):
        return "a size is symbolic, as in an export"
    if 0 in x.shape:
        return "an empty batch"
    spread = keras.distribution.distribution() or not jax.sharding.get_abstract_mesh().empty
    return "it is distributed over several devices" if spread else ""


@dataclass(frozen=True)
class _Norm:
    """Of x, the four vectors, and perhaps a residual."""

    op: Normalization
    sources = 6

    def forward(self, x: Any, *others: Any) -> Any:
        return binding.run(self.op.forward(x, others[:4], *others[4:]))[0]

    def keep(self, y: Any, operands: Sequence[Any], needed: Sequence[bool]) -> Sequence[Any]:
        return [*operands[:5], *self.op.kept(y, *operands[5:])]

    def backward(self, run: Run, kept: Any, dy: Any, needed: Sequence[bool]) -> Sequence[Any]:
        x, vectors = kept[0], kept[1:5]
        dx, dgamma, dbeta, *dresidual = run(self.op.backward(x, vectors, dy, *kept[5:]))
        dmean = dvariance = None
        if any(needed[1:3]):  # of moving statistics
            gamma, inverse = vectors[2], jax.lax.rsqrt(vectors[1] + self.op.epsilon)
            dmean, dvariance = -dbeta * gamma * inverse, -0.5 * dgamma * gamma * inverse**2
        return [dx, dmean, dvariance, dgamma, dbeta, *(dresidual or [dy])]


def norm(norm: Norm) -> Normalized:
    x, (residual, activation, *_) = norm.x, norm.epilogue
    op = Normalization(norm.axis, float(norm.epsilon), activation, norm.batch_statistics)
    if norm.batch_statistics:
        statistics = binding.run(op.moments(jax.lax.stop_gradient(x)))
        moving.update(norm, *statistics)
    else:
        statistics = list(norm.moving("float32"))
    operands = (x, *statistics, *norm.affine("float32"))
    y = derivatives.call(_Norm(op), *operands, *([] if residual is None else [residual]))
    return Normalized(y, recipe=(op, operands) if residual is None else None)


@dataclass(frozen=True)
class _Conv:
    """Of x, the weights and perhaps a bias; then the operands of the norm that gave x, if any."""

    op: Convolution
    sources: int
    origin: Normalization | None

    def forward(self, *operands: Any) -> Any:
        return binding.run(self.op.forward(*operands[: self.sources]))[0]

    def keep(self, y: Any, operands: Sequence[Any], needed: Sequence[bool]) -> Sequence[Any]:
        inputs = operands[self.sources :] or operands[:1]
        return [operands[1], *(inputs if any(needed[1:]) else ())]

    def backward(self, run: Run, kept: Any, dy: Any, needed: Sequence[bool]) -> Sequence[Any]:
        (weights, *inputs), found = kept, []
        if inputs:
            # If it did not wait for dy, XLA would remake x at once, or merge it with the first.
            (x,) = run(self.origin.forward(inputs[0], inputs[1:]), [dy]) if self.origin else inputs
            found = run(self.op.weight_gradient(x, dy))
        # And if this did not wait, it would run ahead and leave many such tensors waiting.
        dx = run(self.op.input_gradient(dy, weights), found[:1])[0] if needed[0] else None
        return [dx, *found]


def conv(conv: Conv) -> Any:
    kernel, *bias = conv.parameters()
    own = [conv.x, kernel, *([] if conv.depthwise else bias)]
    origin, operands = conv.recipe or (None, ())
    function = _Conv(Convolution(conv.rows, conv.columns, conv.depthwise), len(own), origin)
    y = derivatives.call(function, *own, *operands)
    return y + bias[0] if bias and conv.depthwise else y
