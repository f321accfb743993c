"""What TensorFlow is doing around a call: tracing, compiling, exporting, and on which device."""

import functools
import os
import re
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_fastnorm import cudnn
from keras_fastnorm.backends.tensorflow import compat
from keras_fastnorm.compat import attention_api
from keras_fastnorm.ops.dropout import Generator
from keras_fastnorm.ops.kernels import Context

_PHILOX = Generator(
    "philox",
    lambda layer, shape: attention_api.next_seed(layer),
    lambda seed, rate, shape: tf.random.stateless_uniform(shape, seed) >= rate,
)


def context(inputs: Sequence[Any], training: bool) -> Context:
    compiled = observed = ""
    traces = not tf.executing_eagerly()
    if traces:
        compiled = _compiler() or compat.converter()
        if compat.overrides_gradients():
            observed = "a gradient is overridden"
        elif not training and not compat.in_keras_step():
            observed = "a traced inference call, which may be exported"
        if not compiled and not observed:
            compat.retrace_under_xla()
    is_on_cpu = all(map(on_cpu, inputs))
    state = replicas(), compat.op_determinism(), cudnn.persistent_by_default()
    # An eager tape keeps every op's output, so to recompute one would save nothing.
    differentiated = compat.tape_is_recording()
    return Context(
        compiled,
        observed,
        is_on_cpu,
        differentiated,
        traces,
        traces,
        state=state,
        generator=_PHILOX,
    )


def learning(inputs: Sequence[Any]) -> tuple[bool, ...]:
    """Which inputs need gradients. A tape watches frozen variables too, but those don't count."""
    if not compat.tape_is_recording():
        return (False,) * len(inputs)
    is_variable = keras.Variable, tf.Variable
    return tuple(
        x.trainable if isinstance(x, is_variable) else compat.is_taped([x]) for x in inputs
    )


def shape_of(x: Any) -> tuple[int | None, ...] | None:
    return None if x.shape.rank is None else tuple(x.shape)


def is_tracing() -> bool:
    return not tf.executing_eagerly()


def as_users_code(function: Any) -> Any:
    """Applies AutoGraph, as a `tf.function` would if it reached this `call` without Keras."""
    autograph = tf.__internal__.autograph
    return autograph.tf_convert(function, autograph.control_status_ctx(), convert_by_default=False)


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
