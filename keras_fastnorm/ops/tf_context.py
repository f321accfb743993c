"""What TensorFlow is doing around a call: tracing, compiling, exporting, and on which device."""

import functools
import os
import re
from typing import Any

import tensorflow as tf

from keras_fastnorm.compat import tf_api


def needs_plain_ops(training: bool) -> str:
    """Why only plain ops may be emitted here, or an empty string."""
    if tf.executing_eagerly():
        return ""
    if tf_api.in_xla_context():
        return "compiled by XLA"
    if _auto_clustering():
        return "XLA auto-clustering is on"
    tracer = tf_api.tracer()
    if tracer == "export":
        return "traced for export"
    if tracer == "vectorized_map":
        return "inside tf.vectorized_map"
    if not training and tracer != "keras_step" and not _in_keras_step_of_strategy():
        return "a traced inference call, which may be exported"
    return ""


def in_this_trace(tensor: Any) -> bool:
    return tf.is_symbolic_tensor(tensor) and tensor.graph is tf.compat.v1.get_default_graph()


def _in_keras_step_of_strategy() -> bool:
    # Replicas are traced on threads of their own, whose stacks don't show who started them.
    # Nobody exports from there.
    return replicas() > 1


def _auto_clustering() -> bool:
    flags = os.environ.get("TF_XLA_FLAGS", "")
    return bool(tf.config.optimizer.get_jit() or re.search(r"tf_xla_auto_jit=[^0-]", flags))


@functools.cache
def _has_accelerator() -> bool:
    return any(device.device_type != "CPU" for device in tf.config.list_logical_devices())


def on_cpu(tensor: Any) -> bool:
    if not _has_accelerator():
        return True
    # A tensor that no scope has placed will go to the accelerator.
    return tf.DeviceSpec.from_string(getattr(tensor, "device", None) or "").device_type == "CPU"


def replicas() -> int:
    """How many replicas run this code in step with each other."""
    context = tf.distribute.get_replica_context()
    return 1 if context is None else int(context.num_replicas_in_sync)


def sum_over_replicas(values: Any) -> Any:
    return tf.distribute.get_replica_context().all_reduce(tf.distribute.ReduceOp.SUM, values)


def add_same_shape(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    """a + b, which fails when run if sizes unknown while tracing would broadcast."""
    return tf.add_n([a, b])
