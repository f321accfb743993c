"""Batch normalization, with a residual and an activation as its epilogue."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from keras import layers, ops

from keras_fastnorm.compat import keras_api
from keras_fastnorm.graph.types import Value
from keras_fastnorm.ops import moments
from keras_fastnorm.ops.activations import LINEAR
from keras_fastnorm.ops.base import Attributes, Launch, Op, Output, Pullback, Run, Upstream
from keras_fastnorm.ops.builder import Builder, Reader
from keras_fastnorm.ops.fill import vector
from keras_fastnorm.ops.general_batch_norm import GeneralBatchNorm
from keras_fastnorm.ops.moving_average import MovingAverage
from keras_fastnorm.ops.tensors import dtype_of, is_number, read, sizes_of


@dataclass(frozen=True, kw_only=True)
class BatchNorm(Op):
    """`activation((x - mean) / sqrt(variance + epsilon) * gamma + beta + residual)`.

    Inputs: x; the mean, variance, gamma and beta in float32; and a residual or None. In training,
    the statistics are x's own. If they are passed as None, they are computed as two more outputs.
    """

    name = "batch_norm"

    axis: int
    epsilon: float
    training: bool
    synchronized: bool = False
    recomputed: bool = False  # whether later ops save its inputs and recompute its output

    @property
    def saves_output(self) -> bool:
        """Whether to save y in place of the residual: y gives ReLU's slope, and is kept anyway."""
        return self.activation.name == "relu" and not self.recomputed

    def outputs(self, shape: Any, *others: Any) -> tuple[Output, ...]:
        if others[0] is not None:
            return (Output(shape),)
        statistic = Output(tuple(others[2].shape), "float32")
        return Output(shape), statistic, statistic

    def reference(self, *inputs: Any) -> Sequence[Any]:
        z, *statistics = self.normalized(*inputs[:5])
        z = z if inputs[5] is None else z + read(inputs[5], "float32")
        return read(self.activation(z), dtype_of(inputs[0])), *statistics

    def normalized(self, x: Any, *vectors: Any, merge: moments.Merge | None = None) -> list[Any]:
        """The outputs without the epilogue, in float32."""
        (mean, variance, gamma, beta), x, rank = vectors, read(x, "float32"), len(x.shape)
        axis = self.axis % rank
        if not self.training:
            # Keras' own form, which converters know how to fold into the convolution before it.
            axis = -1 if axis == rank - 1 else axis
            return [ops.batch_normalization(x, mean, variance, axis, beta, gamma, self.epsilon)]
        batch = moments.moments(x, rank, axis, None, merge)  # anew, so that they get gradients
        z = moments.normalize(batch, gamma, beta, self.epsilon, rank, axis)
        return [z, batch.mean, batch.variance_or_nan] if mean is None else [z]

    def attributes(self) -> Attributes:
        return (
            *(("axis", self.axis), ("epsilon", self.epsilon)),
            *(("batch_statistics", self.training), ("saved_output", self.saves_output)),
            *self.activation.attributes(),
        )

    def statistics(self, x: Any, gamma: Any) -> Launch:
        return Launch(self, "moments", (x,), (Output(tuple(gamma.shape), "float32"),) * 2)

    def moments(self, pullback: Pullback, shapes: Any, x: Any) -> Any:
        rank = len(x.shape)
        return moments.moments(read(x, "float32"), rank, self.axis % rank)[:2]

    def saved(self, inputs: Any, outputs: Any, needed: Sequence[bool]) -> Sequence[Any]:
        x, mean, variance, gamma, beta, residual = inputs
        if mean is None:
            mean, variance = outputs[1:]
        if residual is not None and self.saves_output:
            residual = outputs[0]
        return x, mean, variance, gamma, beta, None if self.activation == LINEAR else residual

    def backward(self, run: Run, saved: Any, up: Upstream) -> Sequence[Any]:
        x, _, variance, gamma, _, kept = saved
        whole, weight = Output(sizes_of(x)), Output(tuple(gamma.shape), "float32")
        outputs = (whole, weight, weight) if kept is None else (whole, weight, weight, whole)
        # Without an activation, dy may be the residual's gradient too, so it must stay intact.
        overwrites = () if self.activation == LINEAR else ((5, 0 if kept is None else 3),)
        inputs = *saved[:5], up.dy, kept
        dx, dgamma, dbeta, *dresidual = run(
            Launch(self, "batch_norm_backward", inputs, outputs, None, overwrites)
        )
        dmean = dvariance = None
        if (up.needed[1] or up.needed[2]) and not self.training:
            inverse = ops.rsqrt(variance + self.epsilon)
            dmean, dvariance = -dbeta * gamma * inverse, -0.5 * dgamma * gamma * inverse**2
        return dx, dmean, dvariance, dgamma, dbeta, dresidual[0] if dresidual else up.dy

    def batch_norm_backward(self, pullback: Pullback, shapes: Any, *inputs: Any) -> Any:
        x, mean, variance, gamma, beta, dy, kept = inputs
        op, dresidual = self, []
        if kept is not None and self.saves_output:
            dy = self.activation.gradient_by_output(kept, dy)
            op, kept, dresidual = replace(self, activation=LINEAR), None, [dy]

        def forward(x: Any, gamma: Any, beta: Any, residual: Any = None) -> Any:
            return op.reference(x, mean, variance, gamma, beta, residual)[0]

        sources = [x, gamma, beta, *[kept] * (kept is not None)]
        return *pullback(forward, sources, dy), *dresidual


def read_norm(builder: Builder, layer: Any, x: Value, mask: Value | None = None) -> Value | str:
    rank, training = len(x.shape), bool(builder.training) and layer.trainable
    if rank != keras_api.norm_rank(layer):
        return "its input has another rank than it was built for"
    if reason := _without_a_kernel(layer, x, training, mask):
        op = GeneralBatchNorm(training=training, dtype=layer.compute_dtype, reason=reason)
        return builder.add(op, x, builder.constant(layer), mask if training else None)[0]
    shape = tuple(layer.moving_mean.shape)
    gamma = vector(builder, layer.gamma if layer.scale else None, shape, 1.0)
    beta = vector(builder, layer.beta if layer.center else None, shape, 0.0)
    norm = BatchNorm(
        axis=layer.axis % rank,
        epsilon=float(layer.epsilon),
        training=training,
        synchronized=bool(training and layer.synchronized),
    )
    if not training:
        moving = [
            vector(builder, v, shape, 0.0) for v in (layer.moving_mean, layer.moving_variance)
        ]
        return builder.add(norm, x, *moving, gamma, beta, None)[0]
    y, mean, variance = builder.add(norm, x, None, None, gamma, beta, None)
    builder.add(MovingAverage(), builder.constant(layer), mean, variance, None)
    return y


def _without_a_kernel(layer: Any, x: Value, training: bool, mask: Value | None) -> str:
    if training and getattr(layer, "renorm", False):
        return "renorm"
    if x.dtype != layer.compute_dtype:
        return f"no kernel from {x.dtype} to {layer.compute_dtype}"
    if x.dtype not in ("float32", "float16", "bfloat16"):
        return f"no kernel for {x.dtype}"
    if training and mask is not None:
        return "a mask"
    return "" if is_number(layer.epsilon) else "its epsilon is not a number"


READERS: dict[type, Reader] = {layers.BatchNormalization: read_norm}
