"""Runs a launch as one op, with gradients to any order.

Under a tape, the gradient function is recorded with the op, so only what it needs is saved. A graph
that is differentiated as a whole, such as a branch, finds the launch by the op's `key`.
"""

import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from keras_fastnorm.backends.tensorflow import binding, compat
from keras_fastnorm.native import library
from keras_fastnorm.ops import launches
from keras_fastnorm.ops.activate import Activate
from keras_fastnorm.ops.base import PROLOGUE_INPUTS, Launch, Op, Output, Prologue, Upstream
from keras_fastnorm.ops.gate import Gate
from keras_fastnorm.ops.tensors import known, sizes_of

# Only traced launches keep their shapes, so eager calls with new shapes don't grow these tables.
_keys: dict[Launch, str] = {}
_launches: dict[str, Launch] = {}
_lock = threading.Lock()


def _key(launch: Launch) -> str:
    traced = () if tf.executing_eagerly() else launch.outputs
    outputs = tuple(Output(known(y.shape)) for y in traced)
    bare = launch.without_tensors()._replace(outputs=outputs)
    with _lock:
        key = _keys.setdefault(bare, str(len(_keys)))
        _launches[key] = bare
    return key


def run(launch: Launch, after: Sequence[Any] = ()) -> list[Any]:
    sizes = [n for output in launch.outputs for n in (len(output.shape), *output.shape)]
    if not all(isinstance(n, int) for n in sizes):
        sizes = [n if isinstance(n, int) else tf.cast(n, tf.int64) for n in sizes]
    with tf.control_dependencies(after):
        outputs = binding.ops().fast_norm_call(
            launch.tensors,
            tf.convert_to_tensor(sizes, tf.int64),
            # With a dtype's name, an eager call would take TensorFlow's slow path.
            output_types=[tf.as_dtype(y.dtype or launch.inputs[0].dtype) for y in launch.outputs],
            kernel=launch.name,
            **library.flattened(launch.attributes),
            absent=launch.absent,
            overwrites=[index for pair in launch.given_overwrites for index in pair],
            key=_key(launch),
            name=launch.name,
        )
    if not tf.executing_eagerly():
        for tensor, output in zip(outputs, launch.outputs, strict=True):
            tensor.set_shape(known(output.shape))
    return list(outputs)


def apply(op: Op, *inputs: Any) -> Sequence[Any]:
    own, prologue = launches.split(op, inputs)
    given = [x for x in own if x is not None]
    if compat.has_tangent(given):
        # Forward mode runs a recorded gradient with tapes turned off, but our gradients need tapes.
        return [*run(op.forward(*own)), *[own[0]] * op.returns_x]
    with compat.unrecorded():
        outputs = run(launches.forward(op, inputs, prunes=True))
        outputs += [tf.identity(own[0])] if op.returns_x else []
    needed = [x is not None and compat.is_watched(x) for x in own]
    if not any(needed):
        return outputs
    saved = op.saved(own, outputs, needed)
    shape = sizes_of(prologue[0] if prologue else own[0])  # reading x's shape would compute x
    places = [x is not None for x in own]
    recomputing = functools.partial(_run_recomputing, op.prologue, prologue)

    def gradient(dy: Any, skip: Any = None) -> list[Any]:
        up = Upstream(tf.convert_to_tensor(dy), _dense(skip), shape, needed)
        found = launches.only_needed(op.backward(recomputing, saved, up), needed)
        return list(itertools.compress(found, places))

    compat.record_gradient([outputs[0], *outputs[-1:] * op.accumulates], given, gradient)
    return outputs


def with_gradient(function: Any, gradient: Any, x: Any, scale: Any) -> Any:
    return tf.custom_gradient(lambda x: (function(x), lambda dy: gradient(_dense(dy), scale)))(x)


def _dense(gradient: Any) -> Any:
    return None if gradient is None else tf.convert_to_tensor(gradient)


def _run_recomputing(
    prologue: Prologue | None, tensors: Sequence[Any], launch: Launch, after: Sequence[Any] = ()
) -> list[Any]:
    """Runs a launch with its prologue. A tape for second derivatives sees it as reading x."""
    if prologue is None or launch.prologue is None or compat.has_tangent(launch.tensors):
        return run(launch, after)
    with compat.unrecorded():
        outputs = run(launch.recomputing(prologue, tensors), after)
    compat.record_gradient(outputs, launch.tensors, functools.partial(_plain_gradients, launch))
    return outputs


def pullback(function: Callable[..., Any], sources: Sequence[Any], dy: Any) -> list[Any]:
    """The gradients of `function(*sources)` for `dy`, which is a list if the result is one."""
    # Copy each source into this graph: in control flow, an op's inputs belong to another one.
    sources = [tf.identity(source) for source in sources]
    floats = [source for source in sources if source.dtype.is_floating]
    with tf.GradientTape() as tape:
        tape.watch(floats)
        y = function(*sources)
    found = iter(tape.gradient(y, floats, dy, unconnected_gradients="zero"))
    return [_dense(next(found)) if source.dtype.is_floating else None for source in sources]


def _plain_gradients(launch: Launch, *upstream: Any) -> list[Any]:
    def used(*tensors: Any) -> list[Any]:
        outputs = launches.run_plainly(pullback, launch.with_tensors(tensors))
        return [y for y, dy in zip(outputs, upstream, strict=True) if dy is not None]

    return pullback(used, launch.tensors, [_dense(dy) for dy in upstream if dy is not None])


@tf.RegisterGradient("FastNormCall")
def _gradient(call: Any, *upstream: Any) -> list[Any]:
    launch = _launches[tf.compat.as_str(call.get_attr("key"))].with_tensors(call.inputs[:-1])
    # Forward mode calls this while the op is being built, before its shapes have been set.
    for y, dy, output in zip(call.outputs, upstream, launch.outputs, strict=False):
        for tensor in filter(tf.is_symbolic_tensor, (y, dy)):
            tensor.set_shape(output.shape)
    if launch.name != launch.op.name:
        shapes = (d if d is not None else y for d, y in zip(upstream, call.outputs, strict=True))
        launch = launch._replace(outputs=tuple(Output(sizes_of(_dense(y))) for y in shapes))
        return [*_plain_gradients(launch, *upstream), None]
    op, count = (
        replace(launch.op, prologue=launch.prologue),
        PROLOGUE_INPUTS if launch.prologue else 1,
    )
    skipped = compat.skipped_inputs(call)
    wanted = launch.with_tensors([i not in skipped for i in range(len(call.inputs))]).inputs
    needed = [any(wanted[:count]), *map(bool, wanted[count:])]
    prologue, own = launch.inputs[:count], (launch.inputs[0], *launch.inputs[count:])
    dy = tf.zeros_like(call.outputs[0]) if upstream[0] is None else _dense(upstream[0])
    skip = _dense(upstream[-1]) if op.accumulates and not op.returns_x else None
    up = Upstream(dy, skip, sizes_of(own[0]), needed)
    saved = launches.saved(op, (*own, *prologue) if op.prologue else own, call.outputs, needed)
    dx, *others = launches.backward(op, run, saved, up)
    found = [*(_through(op.prologue, prologue, dx, up.shape) if op.prologue else [dx]), *others]
    return [*(g for g, x in zip(found, launch.inputs, strict=True) if x is not None), None]


def _through(prologue: Prologue, tensors: Sequence[Any], dy: Any, shape: Any) -> list[Any]:
    """The gradients of a prologue's tensors. In a forward launch it has no residual."""
    if dy is None:
        return [None] * PROLOGUE_INPUTS
    up, dgate = Upstream(dy, None, shape, [True] * 6), None
    if tensors[-1] is not None:
        saved = [None, tensors[-1], *tensors[:-1], None]
        dy, dgate, *_ = launches.backward(Gate(prologue=prologue), run, saved, up)
    found = [dy, *[None] * 4]
    if tensors[1] is not None:
        found = [*launches.norm_of(prologue).backward(run, tensors[:6], up._replace(dy=dy))[:5]]
    elif prologue.activation.name != "linear":
        activate = Activate(activation=prologue.activation)
        (found[0],) = activate.backward(run, tensors[:1], up._replace(dy=dy))
    return [*found, None, dgate]
