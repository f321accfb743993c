"""TensorFlow's kernels for each op, the best first."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from keras_fastnorm.backends.tensorflow import (
    all_reduce,
    binding,
    calls,
    context,
    conv_framework,
    conv_small,
    norm_framework,
    norm_native,
    norm_sync,
    update_batch,
    update_framework,
    update_native,
)
from keras_fastnorm.native import library, tables
from keras_fastnorm.ops import kernels, norm_reference, update
from keras_fastnorm.ops.conv import SMALL_MAP, Conv
from keras_fastnorm.ops.kernels import Kernel
from keras_fastnorm.ops.norm import Norm, Normalized, NormKernel, fused_obstacle
from keras_fastnorm.ops.producer import ProducerKernel
from keras_fastnorm.ops.update import UpdateKernel

_NATIVE: dict[str, Any] = {"cpu_only": True, "unavailable": binding.problem}
_SMALL: dict[str, Any] = {"cpu_only": True, "plain": True}


def _portable_norm(norm: Norm) -> Normalized:
    y, epilogue = norm_reference.normalized(norm, norm_sync.find_merge), norm.epilogue
    # An inference graph may be exported, and should hold no more than stock's would.
    if epilogue.residual is None or epilogue.may_broadcast or not norm.called_for_training:
        return Normalized(epilogue(y))
    # Unlike `+`, this fails when run if sizes unknown while tracing would broadcast.
    return Normalized(epilogue.activation(tf.add_n([y, epilogue.residual])))


NORMS = (
    NormKernel(
        "native",
        norm_native.forward,
        obstacle=fused_obstacle,
        extend=norm_native.extend,
        **_NATIVE,
    ),
    NormKernel("framework", norm_framework.forward, obstacle=norm_framework.obstacle),
    NormKernel("portable", _portable_norm, plain=True),
)

PRODUCERS = tables.rows(calls.BINDING, lambda: library.require().isa, "TensorFlow", **_NATIVE)
PRODUCERS[Conv] = (
    ProducerKernel(
        "portable",
        conv_small.product,
        conv_small.has_one_output,
        note=f"{SMALL_MAP}: a matrix product",
        **_SMALL,
    ),
    ProducerKernel(
        "portable",
        conv_small.padded,
        conv_small.applies,
        note=f"{SMALL_MAP}: padded first",
        **_SMALL,
    ),
    *PRODUCERS[Conv],
    ProducerKernel("framework", conv_framework.forward, conv_framework.applies),
)

UPDATES = (
    UpdateKernel(
        "native",
        update_native.forward,
        obstacle=functools.partial(update_batch.obstacle, natively=True),
        whole_step=update_native.whole_step,
        **_NATIVE,
    ),
    UpdateKernel("framework", update_framework.forward, obstacle=update_batch.obstacle),
    UpdateKernel("portable", update.reference, plain=True),
)

_FINITE_CHECKS = (Kernel("native", update_native.all_finite, **_NATIVE),)


def all_finite(gradients: Sequence[Any], stock: Callable[[Sequence[Any]], Any]) -> tf.Tensor:
    """Whether every replica's gradients are finite, so that all take the step or all skip it."""
    dense: list[Any] = []
    others: list[Any] = []
    for gradient in gradients:
        if gradient is not None:
            fits = isinstance(gradient, tf.Tensor) and gradient.dtype == tf.float32
            (dense if fits else others).append(gradient)
    kernel = dense and kernels.select(_FINITE_CHECKS, dense, context.context(dense, True))[0]
    if not kernel:
        return all_reduce.all_true(stock(gradients))
    finite = kernel.forward(dense)
    return all_reduce.all_true(tf.logical_and(finite, stock(others)) if others else finite)
