"""TensorFlow's kernels for each op, the best first."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from keras_fastnorm.backends.tensorflow import (
    all_reduce,
    batch_norm_framework,
    batch_norm_native,
    binding,
    calls,
    context,
    conv_framework,
    conv_small,
    replica_statistics,
    update_batch,
    update_framework,
    update_native,
)
from keras_fastnorm.graph.types import Node
from keras_fastnorm.native import kernels as native
from keras_fastnorm.native import library
from keras_fastnorm.ops import kernels, portable, update
from keras_fastnorm.ops.batch_norm import BatchNorm
from keras_fastnorm.ops.conv import Conv
from keras_fastnorm.ops.kernels import Context, Kernel
from keras_fastnorm.ops.moving_average import MovingAverage
from keras_fastnorm.ops.update import UpdateKernel
from keras_fastnorm.ops.windows import SMALL_MAP

_NATIVE: dict[str, Any] = {"cpu_only": True, "unavailable": binding.problem}
_small = functools.partial(Kernel, "portable", cpu_only=True, plain=True)


def _spans_replicas(node: Node, _: Context) -> bool:
    return bool(node.op.synchronized and context.replicas() > 1)


KERNELS = kernels.joined(
    {
        BatchNorm: [Kernel("native", batch_norm_native.synchronized, _spans_replicas, **_NATIVE)],
        MovingAverage: [Kernel("native", batch_norm_native.move, **_NATIVE)],
        Conv: [
            _small(
                conv_small.product, conv_small.has_one_output, note=f"{SMALL_MAP}: a matrix product"
            ),
            _small(conv_small.padded, conv_small.applies, note=f"{SMALL_MAP}: padded first"),
        ],
    },
    native.table(calls.apply, calls.run, lambda: library.require().isa, "TensorFlow", **_NATIVE),
    {
        BatchNorm: [
            Kernel(
                "framework",
                batch_norm_framework.forward,
                unsupported=batch_norm_framework.unsupported,
            )
        ],
        Conv: [Kernel("framework", conv_framework.forward, conv_framework.applies)],
    },
    # Unlike `+`, `add_n` fails when run if sizes that were unknown while tracing differ.
    portable.table(calls.with_gradient, replica_statistics.find_merge, lambda *xs: tf.add_n(xs)),
)

UPDATES = (
    UpdateKernel(
        "native",
        update_native.forward,
        unsupported=functools.partial(update_batch.unsupported, natively=True),
        whole_step=update_native.whole_step,
        **_NATIVE,
    ),
    UpdateKernel("framework", update_framework.forward, unsupported=update_batch.unsupported),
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
