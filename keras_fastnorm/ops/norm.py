"""Batch normalization in two steps: `start` takes the statistics, and its result finishes."""

from types import ModuleType

import keras

from keras_fastnorm.ops import norm_portable, routes
from keras_fastnorm.ops.norm_spec import Finish, Norm, dtype_of
from keras_fastnorm.ops.routes import Route

KERNEL_DTYPES = ("float32", "float16", "bfloat16")


def choose_route(norm: Norm) -> Route:
    route = routes.choose(norm.x, training=norm.called_for_training)
    if route.name == "portable":
        return route
    dtype = dtype_of(norm.x)
    if dtype not in KERNEL_DTYPES or dtype != norm.output_dtype:
        return Route("portable", f"no kernel from {dtype} to {norm.output_dtype}")
    if norm.batch_statistics and norm.mask is not None:
        return Route("portable", "a mask")
    if route.name == "framework":
        if norm.batch_statistics and norm.across_replicas:
            return Route("portable", "synchronized across replicas")
        if reason := _framework().obstacle(norm):
            return Route("portable", reason)
    return route


def start(norm: Norm, route: Route) -> Finish:
    """Takes the statistics, and updates the moving ones, once.

    On TensorFlow the result may be called again, with another residual and activation.
    """
    if route.name == "native":
        from keras_fastnorm.ops import norm_native

        return norm_native.start(norm)
    finish: Finish = (_framework() if route.name == "framework" else norm_portable).start(norm)
    return finish


def _framework() -> ModuleType:
    if keras.backend.backend() == "torch":
        from keras_fastnorm.ops import norm_torch

        return norm_torch
    from keras_fastnorm.ops import norm_framework

    return norm_framework
