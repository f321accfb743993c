"""Batch normalization in plain ops: for XLA, export, and whatever the kernels can't do."""

from typing import Any

import keras
from keras import ops

from keras_fastnorm.ops import moving
from keras_fastnorm.ops.activations import LINEAR, Activation
from keras_fastnorm.ops.norm_moments import Moments, moments, normalize, statistics_dtype
from keras_fastnorm.ops.norm_spec import Finish, Norm, dtype_of, read


def batch_moments(norm: Norm) -> Moments:
    x = read(norm.x, statistics_dtype(norm.x))
    return moments(x, norm.rank, norm.axis, norm.mask, norm.across_replicas)


def finisher(norm: Norm, normalized: Any) -> Finish:
    y = read(normalized, norm.output_dtype)

    def finish(
        residual: Any = None, activation: Activation = LINEAR, may_broadcast: bool = False
    ) -> Any:
        if residual is None:
            return activation(y)
        # An inference graph may be exported, and should hold no more than stock's would.
        strict = norm.called_for_training and not may_broadcast
        if strict and keras.backend.backend() == "tensorflow":
            from keras_fastnorm.ops import tf_context

            return activation(tf_context.add_same_shape(y, residual))
        return activation(y + residual)

    return finish


def _suits_jax_form(norm: Norm) -> bool:
    if keras.backend.backend() != "jax" or norm.mask is not None or norm.across_replicas:
        return False
    sized = all(isinstance(size, int) and size > 0 for size in norm.x.shape)
    return sized and bool(keras.backend.is_float_dtype(dtype_of(norm.x)))


def start(norm: Norm) -> Finish:
    dtype = statistics_dtype(norm.x)
    gamma, beta = norm.affine(dtype)
    if norm.batch_statistics and _suits_jax_form(norm):
        from keras_fastnorm.ops import norm_jax

        y, mean, variance = norm_jax.normalize(norm.x, gamma, beta, norm.axis, float(norm.epsilon))
        moving.update(norm, mean, variance)
    elif norm.batch_statistics:
        batch = batch_moments(norm)
        moving.update(norm, batch.mean, batch.variance_or_nan)
        y = normalize(batch, gamma, beta, norm.epsilon, norm.rank, norm.axis)
    else:
        # Keras' own form, which converters know how to fold into the convolution before it.
        axis = -1 if norm.axis == norm.rank - 1 else norm.axis
        mean, variance = norm.moving(dtype)
        y = ops.batch_normalization(
            read(norm.x, dtype), mean, variance, axis, beta, gamma, norm.epsilon
        )
    return finisher(norm, y)
