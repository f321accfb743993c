"""Reads a layer, as it is at this moment, into its op's spec, and finds the kernel for that."""

from collections.abc import Callable
from typing import Any

import keras

from keras_fastnorm.backends import BACKEND
from keras_fastnorm.compat import keras_api
from keras_fastnorm.fusion.patterns import Block
from keras_fastnorm.fusion.roles import Kind
from keras_fastnorm.ops import kernels
from keras_fastnorm.ops.conv import Conv, ConvKernel, window
from keras_fastnorm.ops.epilogue import Epilogue
from keras_fastnorm.ops.kernels import Context, Route
from keras_fastnorm.ops.norm import Norm, NormKernel
from keras_fastnorm.ops.tensors import dtype_of, is_dense, static_shape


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


def choose_norm(norm: Norm, context: Context) -> tuple[NormKernel, Route]:
    kernels.check_forced(BACKEND.norms, keras.backend.backend())
    kernel, route = kernels.select(BACKEND.norms, norm, context)
    assert kernel is not None, "each table ends on the reference"
    return kernel, route


def choose_conv(
    block: Block, x: Any, remake: Callable[[], Any] | None, context: Context
) -> tuple[ConvKernel | None, Any, Route]:
    """The producer's kernel and spec. With no kernel, Keras' own code must run."""
    conv = _conv_of(block, x, remake)
    if isinstance(conv, str):
        return None, None, Route("stock", conv)
    kernel, route = kernels.select(BACKEND.convolutions, conv, context)
    return kernel, conv, route


def _conv_of(block: Block, x: Any, remake: Callable[[], Any] | None) -> Conv | str:
    """Or why there is no spec. What Keras has an error for is left to it."""
    assert block.producer is not None
    layer, depthwise = block.producer.operation, block.producer.role.kind is Kind.DEPTHWISE
    if layer.data_format != "channels_last":
        return "no kernel for channels first"
    if layer.dilation_rate not in (1, (1, 1), [1, 1]):
        return "no kernel for dilation"
    shape = static_shape(x) or ()
    if len(shape) != 4 or not all(shape[1:]) or not is_dense(x):
        return "its image size is unknown while tracing"
    kernel = layer.kernel
    # Keras, too, goes by the kernel and not by `kernel_size` or `groups`.
    if kernel.shape[2] != shape[3] or (depthwise and kernel.shape[3] != 1):
        return "no kernel for a depth multiplier" if depthwise else "no kernel for groups"
    zeros = block.padding.operation.padding if block.padding else ((0, 0), (0, 0))
    usual = layer.padding in ("same", "valid") and dtype_of(x) == layer.compute_dtype
    if not usual or not _is_pair(layer.strides, 1) or not all(_is_pair(z, 0) for z in zeros):
        return "it has unusual settings"
    axes = zip(shape[1:3], kernel.shape[:2], layer.strides, zeros, strict=True)
    rows, columns = (window(n, k, s, layer.padding == "same", z) for n, k, s, z in axes)
    if min(rows.outputs, columns.outputs) < 1:
        return "its kernel is larger than its input"
    bias = layer.bias if layer.use_bias else None
    # A frozen layer's backward pass doesn't need its input.
    return Conv(x, kernel, bias, rows, columns, depthwise, remake if layer.trainable else None)


def _is_pair(value: Any, least: int) -> bool:
    sized = isinstance(value, tuple | list) and len(value) == 2
    return sized and all(isinstance(n, int) and n >= least for n in value)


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
