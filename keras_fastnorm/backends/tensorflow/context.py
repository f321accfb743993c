"""What TensorFlow is doing around a call: tracing, compiling, exporting, and on which device."""

import functools
import os
import re
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_fastnorm.backends.tensorflow import compat
from keras_fastnorm.ops.kernels import Context


def context(operands: Sequence[Any], training: bool) -> Context:
    compiled = saved = ""
    if not tf.executing_eagerly():
        compiled = _compiler() or compat.converter()
        if not training and not compat.in_keras_step():
            saved = "a traced inference call, which may be exported"
    return Context(compiled, saved, all(map(on_cpu, operands)), compat.tape_is_recording())


def is_tracing() -> bool:
    return not tf.executing_eagerly()


def in_this_trace(tensor: Any) -> bool:
    return tf.is_symbolic_tensor(tensor) and tensor.graph is tf.compat.v1.get_default_graph()


def _compiler() -> str:
    if compat.in_xla_context():
        return "compiled by XLA"
    flags = os.environ.get("TF_XLA_FLAGS", "")
    clusters = tf.config.optimizer.get_jit() or re.search(r"tf_xla_auto_jit=[^0-]", flags)
    return "XLA auto-clustering is on" if clusters else ""


@functools.cache
def _has_accelerator() -> bool:
    return any(device.device_type != "CPU" for device in tf.config.list_logical_devices())


def on_cpu(tensor: Any) -> bool:
    if not _has_accelerator():
        return True
    if isinstance(tensor, keras.Variable):
        tensor = tensor.value
    # A tensor that no scope has placed will go to the accelerator.
    return tf.DeviceSpec.from_string(getattr(tensor, "device", None) or "").device_type == "CPU"


def replicas() -> int:
    """How many replicas run this code in step with each other."""
    context = tf.distribute.get_replica_context()
    return 1 if context is None else int(context.num_replicas_in_sync)


def sum_over_replicas(values: Any) -> Any:
    return tf.distribute.get_replica_context().all_reduce(tf.distribute.ReduceOp.SUM, values)
