"""Reads a batch norm, as it is at this moment, into its spec, and finds the kernel for that."""

from typing import Any

import keras

from keras_fastnorm.backends import BACKEND
from keras_fastnorm.compat import keras_api
from keras_fastnorm.ops import kernels
from keras_fastnorm.ops.epilogue import Activation, Epilogue
from keras_fastnorm.ops.kernels import Context, Route
from keras_fastnorm.ops.norm import Norm, NormKernel
from keras_fastnorm.ops.recipe import Recipe, Steps
from keras_fastnorm.ops.tensors import is_number


def norm_of(layer: Any, x: Any, training: Any, mask: Any, epilogue: Epilogue) -> Norm:
    rank = keras_api.norm_rank(layer, x)
    if mask is not None and len(mask.shape) != rank - 1:
        raise ValueError(
            "Expected the mask to have one dimension less than the inputs. "
            f"Received: mask.shape={mask.shape}, inputs.shape={x.shape}"
        )
    batch_statistics = bool(training) and layer.trainable
    return Norm(
        x=x,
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
        batch_statistics=batch_statistics,
        mask=mask,
        synchronized=layer.synchronized,
        renorm=layer if batch_statistics and getattr(layer, "renorm", False) else None,
        epilogue=epilogue,
    )


def ending_of(layer: Any, rank: int, activation: Activation) -> Recipe | None:
    """A norm by its moving statistics, for the float32 convolution before it to run."""
    usual = layer.built and layer.compute_dtype == "float32" and is_number(layer.epsilon)
    if not usual or keras_api.norm_rank(layer, None) != rank or layer.axis not in (-1, rank - 1):
        return None
    affine = layer.gamma if layer.scale else None, layer.beta if layer.center else None
    steps = Steps(float(layer.epsilon), activation)
    return Recipe(steps, None, layer.moving_mean, layer.moving_variance, *affine)


def choose_norm(norm: Norm, context: Context) -> tuple[NormKernel, Route]:
    kernels.check_forced(BACKEND.norms, keras.backend.backend())
    kernel, route = kernels.select(BACKEND.norms, norm, context)
    assert kernel is not None, "each table ends on the reference"
    return kernel, route


def check_residual(inputs: Any, residual: Any) -> None:
    if not hasattr(residual, "shape"):
        raise TypeError(f"Expected `residual` to be a tensor. Received: {type(residual).__name__}")
    expected, received = tuple(inputs.shape), tuple(residual.shape)
    if len(expected) != len(received) or any(
        a is not None and b is not None and a != b for a, b in zip(expected, received, strict=True)
    ):
        raise ValueError(
            f"Expected `residual` to have the shape of the input, {expected}. Received: {received}"
        )
