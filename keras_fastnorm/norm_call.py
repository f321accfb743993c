"""Runs one call of a Keras norm layer on the best route, and remembers which that was."""

import weakref
from typing import Any

import keras

from keras_fastnorm.compat import keras_api
from keras_fastnorm.ops import moving, norm, norm_moments, norm_portable, routes
from keras_fastnorm.ops.norm_spec import Finish, Norm, read
from keras_fastnorm.ops.routes import Route

# Kept off the layers, where Keras would track and save it.
last_route: weakref.WeakKeyDictionary[keras.Layer, Route] = weakref.WeakKeyDictionary()
_RENORM = Route("portable", "renorm")


def start(
    layer: keras.layers.BatchNormalization, inputs: Any, training: Any, mask: Any
) -> tuple[Finish, Route]:
    """Takes the statistics of `inputs`; the first result then gives the output."""
    rank = keras_api.norm_rank(layer)
    if mask is not None and len(mask.shape) != rank - 1:
        raise ValueError(
            "Expected the mask to have one dimension less than the inputs. "
            f"Received: mask.shape={mask.shape}, inputs.shape={inputs.shape}"
        )
    spec = Norm(
        x=keras.ops.convert_to_tensor(inputs),
        gamma=layer.gamma if layer.scale else None,
        beta=layer.beta if layer.center else None,
        moving_mean=layer.moving_mean,
        moving_variance=layer.moving_variance,
        rank=rank,
        axis=layer.axis % rank,
        epsilon=layer.epsilon,
        momentum=layer.momentum,
        output_dtype=layer.compute_dtype,
        called_for_training=bool(training),
        batch_statistics=bool(training) and layer.trainable,
        mask=mask,
        synchronized=layer.synchronized,
    )
    if spec.batch_statistics and getattr(layer, "renorm", False):
        route = _RENORM
        finish = _start_renorm(layer, spec)
    else:
        route = norm.choose_route(spec)
        finish = norm.start(spec, route)
    if not keras_api.in_torch_compile() and not keras_api.in_symbolic_scope():
        last_route[layer] = route
    return finish, route


def route_of(layer: keras.layers.BatchNormalization) -> Route:
    """The route of a layer's last call, or the one that a training step would take."""
    if layer in last_route:
        return last_route[layer]
    if layer.trainable and getattr(layer, "renorm", False):
        return _RENORM
    if layer.compute_dtype not in norm.KERNEL_DTYPES:
        return Route("portable", f"no kernel for {layer.compute_dtype}")
    return routes.choose()


def _start_renorm(layer: keras.layers.BatchNormalization, spec: Norm) -> Finish:
    """Keras' own corrections and updates, around our statistics."""
    dtype = norm_moments.statistics_dtype(spec.x)
    batch = norm_portable.batch_moments(spec)
    gamma, beta = keras_api.renorm_affine(layer, batch.mean, batch.variance, *spec.affine(dtype))
    state = [layer.moving_mean, layer.moving_variance]
    state += [layer.moving_stddev, layer.renorm_mean, layer.renorm_stddev]
    # Cloned, since a PyTorch variable is assigned in place.
    before = [read(variable, dtype) * 1.0 for variable in state]
    keras_api.renorm_update(layer, batch.mean, batch.variance)
    bits = moving.finite_bits(batch.variance_or_nan)
    for variable, old in zip(state, before, strict=True):
        moving.assign_where(bits, variable, read(variable, dtype), old)
    y = norm_moments.normalize(batch, gamma, beta, spec.epsilon, spec.rank, spec.axis)
    return norm_portable.finisher(spec, y)
