"""A batch norm by our own CPU kernels, and what keeps any of those kernels from running."""

from typing import Any

import jax
import keras

from keras_fastnorm.backends.jax import binding
from keras_fastnorm.backends.jax.derivatives import BINDING
from keras_fastnorm.native.norms import Normalization
from keras_fastnorm.ops import moving
from keras_fastnorm.ops.kernels import Context
from keras_fastnorm.ops.norm import Norm, Normalized, replicas_obstacle


def obstacle_for_norm(norm: Norm, context: Context) -> str:
    return replicas_obstacle(norm, context) or obstacle(norm)


def obstacle(spec: Any) -> str:
    if not all(isinstance(size, int) for size in spec.x.shape):
        return "a size is symbolic, as in an export"
    if 0 in spec.x.shape:
        return "an empty batch"
    spread = keras.distribution.distribution() or not jax.sharding.get_abstract_mesh().empty
    return "it is distributed over several devices" if spread else ""


def norm(norm: Norm) -> Normalized:
    x, (residual, activation, *_), remade = norm.x, norm.epilogue, norm.epilogue.remade
    op = Normalization(norm.axis, float(norm.epsilon), activation, norm.batch_statistics, remade)
    if norm.batch_statistics:
        statistics = norm.moments or binding.run(op.moments(jax.lax.stop_gradient(x)))
        moving.update(norm, *statistics)
    else:
        statistics = list(norm.moving("float32"))
    vectors = (*statistics, *norm.affine("float32"))
    (y,), _ = BINDING.call(op, [x, *vectors, *([] if residual is None else [residual])])
    return Normalized(y, recipe=norm.recipe(vectors, norm.batch_statistics))
