"""Sends an optimizer's passes to the best route, and what is left over to Keras' own code."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_fastnorm import patches
from keras_fastnorm.compat import keras_api, optimizer_api
from keras_fastnorm.ops import (
    all_reduce,
    routes,
    update_batch,
    update_framework,
    update_native,
)
from keras_fastnorm.ops.routes import Route
from keras_fastnorm.ops.update_batch import Batch

# Under these, each replica may write to its own copy of a variable.
_MIRRORING = (
    tf.distribute.MirroredStrategy,
    tf.distribute.MultiWorkerMirroredStrategy,
    tf.distribute.OneDeviceStrategy,
)


def choose_route(variable: Any) -> Route:
    route = routes.choose(update_batch.backing(variable))
    if route.name == "portable":
        return route
    if keras_api.in_stateless_scope():
        return Route("portable", "a stateless scope")
    if tf.distribute.has_strategy():
        strategy = tf.distribute.get_strategy()
        if not isinstance(strategy, _MIRRORING):
            return Route("portable", type(strategy).__name__)
        if tf.distribute.in_cross_replica_context():
            return Route("portable", "called outside `strategy.run`")
    return route


def whole_step(
    optimizer: keras.Optimizer, gradients: Sequence[Any], variables: Sequence[Any], loss_scale: Any
) -> Route | None:
    """Runs all passes on the native route. Gives None, having done nothing, if it can't."""
    route = choose_route(variables[0])
    if route.name != "native":
        return None
    if optimizer.gradient_accumulation_steps:  # adding to the accumulator makes them dense
        gradients = [tf.convert_to_tensor(gradient) for gradient in gradients]
    fused, rest = update_batch.split(optimizer, gradients, variables)
    if not update_native.can_take_whole_step(optimizer, fused, rest):
        return None
    if loss_scale is not None:
        rest.gradients = [loss_scale.unscale(gradient) for gradient in rest.gradients]
    update_native.whole_step(
        optimizer, fused, rest, 1.0 if loss_scale is None else loss_scale.value
    )
    return _noting(rest, route)


def update(
    optimizer: keras.Optimizer, gradients: Sequence[Any], variables: Sequence[Any], rate: Any
) -> Route:
    """All-reduces and updates; Keras has run the passes before these."""
    route = choose_route(variables[0])
    stock = patches.stock(optimizer, optimizer_api.UPDATE)
    if route.name == "portable":
        stock(gradients, variables, rate)
        return route
    fused, rest = update_batch.split(optimizer, gradients, variables)
    if fused:
        (update_native if route.name == "native" else update_framework).update(fused, rate)
    if rest:
        stock(rest.gradients, rest.variables, rate)
    if not fused:
        return Route("portable", "no dense gradient of a float32 variable")
    if route.name == "native":
        route = Route("native", "the passes around the update are Keras' own")
    return _noting(rest, route)


def all_finite(optimizer: keras.Optimizer, gradients: Sequence[Any]) -> tf.Tensor:
    """Whether every replica's gradients are finite, so that all take the step or all skip it."""
    stock = patches.stock(optimizer, "check_finite")
    dense: list[Any] = []
    others: list[Any] = []
    for gradient in gradients:
        if gradient is not None:
            fits = isinstance(gradient, tf.Tensor) and gradient.dtype == tf.float32
            (dense if fits else others).append(gradient)
    if not dense or routes.choose(dense[0]).name != "native":
        return all_reduce.all_true(stock(gradients))
    finite = update_native.all_finite(dense)
    return all_reduce.all_true(tf.logical_and(finite, stock(others)) if others else finite)


def _noting(rest: Batch, route: Route) -> Route:
    if not rest:
        return route
    note = f"Keras updates {len(rest.variables)} of the variables (sparse, or not float32)"
    return Route(route.name, f"{route.reason}; {note}" if route.reason else note)
