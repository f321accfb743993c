"""Private names of TensorFlow, and of Keras' trainer for it. Checked on 2.18 to 2.22."""

import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import tensorflow as tf
from tensorflow.core.function.polymorphism import function_cache
from tensorflow.python.distribute import values
from tensorflow.python.eager import forwardprop_util, record
from tensorflow.python.framework import config
from tensorflow.python.ops import resource_variable_ops
from tensorflow.python.saved_model import save_context
from tensorflow.python.util import _pywrap_util_port

_PLAIN_VARIABLES = (
    resource_variable_ops.ResourceVariable,
    resource_variable_ops.UninitializedVariable,  # one made while tracing
)

_EXPORTERS = ("keras.src.export", "tensorflow.lite", "tensorflow.python.saved_model", "tf2onnx")


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def converter() -> str:
    """Names the exporter or vectorizer that will rewrite the trace. Only the call stack tells."""
    modules = {str(frame.f_globals.get("__name__")) for frame in _frames()}
    if save_context.in_save_context() or any(name.startswith(_EXPORTERS) for name in modules):
        return "traced for export"
    vectorized = any(name.startswith("tensorflow.python.ops.parallel_for") for name in modules)
    return "inside tf.vectorized_map" if vectorized else ""


def _graphs() -> Iterator[Any]:
    """The function being traced, and then those around it."""
    graph = tf.compat.v1.get_default_graph()
    while getattr(graph, "building_function", False):
        yield graph
        graph = graph.outer_graph


def innermost_function() -> Any:
    """The graph of the function being traced, and not that of a branch or a loop in it."""
    return next((g for g in _graphs() if not getattr(g, "is_control_flow_graph", False)), None)


def in_keras_step() -> bool:
    """Whether the function being traced is Keras' own, whose traces no user gets hold of."""
    return str(getattr(innermost_function(), "name", "")).startswith("one_step_on_data")


def overrides_gradients() -> bool:
    return any(graph._gradient_override_map for graph in _graphs())


class _CacheByCompiler(function_cache.FunctionCache):
    """A function's trace cache, which keeps traces for XLA apart from those with our ops."""

    __slots__ = ()

    def lookup(self, function_type: Any, context: Any = None) -> Any:
        if not tf.executing_eagerly() and not in_xla_context():
            retrace_under_xla()  # the caller's trace is about to hold this one
        return super().lookup(function_type, _marked(context))

    def add(self, fn: Any, context: Any = None) -> None:
        super().add(fn, _marked(context))


def _marked(context: Any) -> Any:
    return context._replace(context=("XLA", context.context)) if in_xla_context() else context


def retrace_under_xla() -> None:
    """Makes each function now being traced get a new trace if it is later called under XLA."""
    for frame in _frames():
        if frame.f_code.co_name == "_maybe_define_function":
            cache = getattr(frame.f_locals.get("tracing_options"), "function_cache", None)
            if type(cache) is function_cache.FunctionCache:
                cache.__class__ = _CacheByCompiler


def forbid_saving(message: str) -> None:
    """Makes `tf.saved_model.save` raise an error if it meets the present trace."""
    for graph in _graphs():
        graph.mark_as_unsaveable(message)


def in_xla_context() -> bool:
    return tf.__internal__.get_enclosing_xla_context() is not None


def local_variable(variable: Any) -> tf.Variable | None:
    """The plain variable that holds this replica's copy, if there is one."""
    if isinstance(variable, _PLAIN_VARIABLES):
        return variable
    if isinstance(variable, values.DistributedVariable) and _is_mirrored(variable):
        in_replica = tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context()
        return variable._get() if in_replica else None
    return None


def _is_mirrored(variable: tf.Variable) -> bool:
    return bool(variable.synchronization != tf.VariableSynchronization.ON_READ)


def with_gradient(
    function: Callable[..., tf.Tensor],
    inputs: Sequence[tf.Tensor],
    gradient: Callable[[tf.Tensor], Sequence[tf.Tensor]],
) -> tf.Tensor:
    """Like `tf.custom_gradient` for tapes, but adds no node for Grappler's patterns to trip on."""
    with unrecorded():
        output = function(*inputs)
    record_gradient([output], inputs, gradient)
    return output


unrecorded = record.stop_recording


def record_gradient(
    outputs: Sequence[tf.Tensor], inputs: Sequence[tf.Tensor], gradient: Callable[..., Any]
) -> None:
    scope = "" if tf.executing_eagerly() else tf.get_current_name_scope()

    def named(*upstream: Any) -> Any:  # named like TensorFlow's gradients, for its profiler
        with tf.name_scope(f"gradient_tape/{scope}/"):
            return gradient(*upstream)

    backward = named if scope else gradient
    record.record_operation("FastNormCustom", list(outputs), list(inputs), backward)


def is_taped(tensors: Sequence[tf.Tensor | None]) -> bool:
    return bool(record.should_record_backprop([x for x in tensors if x is not None]))


def tape_is_recording() -> bool:
    return bool(record.could_possibly_record())


def is_watched(tensor: tf.Tensor) -> bool:
    """Whether the tensor may need a gradient. Always so in a graph, which prunes unused ones."""
    if not tf.executing_eagerly() or record.should_record_backprop([tensor]):
        return True
    return has_tangent([tensor])


def has_tangent(tensors: Sequence[tf.Tensor]) -> bool:
    return bool(forwardprop_util.pack_tangents(list(tensors))[1])


def skipped_inputs(op: Any) -> Sequence[int]:
    """The inputs of an op whose gradients an eager tape will throw away."""
    return getattr(op, "skip_input_indices", None) or ()


def op_determinism() -> bool:
    return bool(config.is_op_determinism_enabled())


def onednn_is_on() -> bool:
    return bool(_pywrap_util_port.IsMklEnabled())
