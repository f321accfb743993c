"""Runs a request as one op, with gradients to any order.

Tapes are told the gradient as it is made, so that they keep no more than it needs. A graph that is
differentiated as a whole, such as a branch or a function under a tape, finds it by the op's key.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from keras_fastnorm.backends.tensorflow import binding, compat
from keras_fastnorm.native import plain, requests
from keras_fastnorm.native.norms import Activating, Normalization
from keras_fastnorm.native.pools import Gating
from keras_fastnorm.native.requests import SUM, Application, Output, Request, Upstream
from keras_fastnorm.ops.epilogue import LINEAR
from keras_fastnorm.ops.recipe import Recipe
from keras_fastnorm.ops.tensors import sizes_of

# Only those of traces hold sizes, so eager calls on ever new shapes add none.
_keys: dict[Request, str] = {}
_requests: dict[str, Request] = {}
_lock = threading.Lock()


def _static(shape: Sequence[Any]) -> tuple[int | None, ...]:
    return tuple(n if isinstance(n, int) else None for n in shape)


def _key(request: Request) -> str:
    traced = () if tf.executing_eagerly() else request.outputs
    bare = request.bare()._replace(outputs=tuple(Output(_static(y.shape)) for y in traced))
    with _lock:
        key = _keys.setdefault(bare, str(len(_keys)))
        _requests[key] = bare
    return key


def run(request: Request, after: Sequence[Any] = ()) -> list[Any]:
    sizes = [n for output in request.outputs for n in (len(output.shape), *output.shape)]
    if not all(isinstance(n, int) for n in sizes):
        sizes = [n if isinstance(n, int) else tf.cast(n, tf.int64) for n in sizes]
    with tf.control_dependencies(after):
        outputs = binding.ops().fast_norm_call(
            request.tensors,
            tf.convert_to_tensor(sizes, tf.int64),
            output_types=[output.dtype or request.inputs[0].dtype for output in request.outputs],
            kernel=request.name,
            text=request.text,
            numbers=[float(number) for number in request.numbers],
            absent=request.absent,
            spare=next((source for source, place in request.overwrites if place == 0), -1),
            key=_key(request),
            name=request.name,
        )
    if not tf.executing_eagerly():
        for tensor, output in zip(outputs, request.outputs, strict=True):
            tensor.set_shape(_static(output.shape))
    return list(outputs)


def _apply(application: Application, operands: Sequence[Any]) -> tuple[Sequence[Any], Any]:
    own, recipe = application.split(operands)
    if compat.has_tangent([x for x in own if x is not None]):
        # Forward mode would find a tape's gradient with tapes turned off, and ours use them.
        outputs = run(application.function.forward(*own))
        return outputs, outputs[SUM] if application.sums else None
    if tf.executing_eagerly():  # a tape keeps every op's output, so a recipe would save nothing
        application, operands, recipe = application._replace(steps=None), own, None
    with compat.unrecorded():
        outputs = run(application.request(operands, prunes=True))
        passed = outputs[SUM] if application.sums else None
        if application.passes_on and passed is None:
            passed = tf.identity(own[0])
    needed = [x is not None and compat.is_watched(x) for x in own]
    if not any(needed):
        return outputs, passed
    kept = application.function.keep(own, outputs, needed)
    shape = sizes_of(recipe.x if recipe else own[0])  # to ask x's own would make x
    whole, places = application._replace(steps=None), requests.marks(own)

    def gradient(dy: Any, skip: Any = None) -> list[Any]:
        up = Upstream(tf.convert_to_tensor(dy), _dense(skip), shape, needed)
        found = whole.backward(functools.partial(_run_through, recipe), kept, up)
        return [g for g, place in zip(found, places, strict=True) if place]

    results = [outputs[0]] if passed is None else [outputs[0], passed]
    compat.record_gradient(results, [x for x in own if x is not None], gradient)
    return outputs, passed


BINDING = requests.Binding(_apply, compat.is_taped)


def _dense(gradient: Any) -> Any:
    return None if gradient is None else tf.convert_to_tensor(gradient)


def _run_through(recipe: Recipe | None, request: Request, after: Sequence[Any] = ()) -> list[Any]:
    """To a tape that takes second derivatives it reads x, whatever that tape saw of the recipe."""
    if recipe is None or request.steps is None or compat.has_tangent(request.tensors):
        return run(request, after)
    with compat.unrecorded():
        outputs = run(request.through(recipe), after)
    compat.record_gradient(outputs, request.tensors, functools.partial(_plain_gradients, request))
    return outputs


def _pullback(function: Callable[..., Any], sources: Sequence[Any], dy: Any) -> list[Any]:
    """Where `function` gives a list, so is `dy`."""
    # Tensors of this graph, one for each source: in control flow, an op's lie in another.
    sources = [tf.identity(source) for source in sources]
    with tf.GradientTape() as tape:
        tape.watch([source for source in sources if source.dtype.is_floating])
        y = function(*sources)
    floats = [source for source in sources if source.dtype.is_floating]
    found = iter(tape.gradient(y, floats, dy, unconnected_gradients="zero"))
    return [_dense(next(found)) if source.dtype.is_floating else None for source in sources]


def _plain_gradients(request: Request, *upstream: Any) -> list[Any]:
    def used(*tensors: Any) -> list[Any]:
        outputs = plain.run(_pullback, request.with_tensors(tensors))
        return [y for y, dy in zip(outputs, upstream, strict=True) if dy is not None]

    return _pullback(used, request.tensors, [_dense(dy) for dy in upstream if dy is not None])


@tf.RegisterGradient("FastNormCall")
def _gradient(op: Any, *upstream: Any) -> list[Any]:
    request = _requests[tf.compat.as_str(op.get_attr("key"))].with_tensors(op.inputs[:-1])
    # Forward mode asks while the op is being made, before its shapes have been set.
    for y, dy, known in zip(op.outputs, upstream, request.outputs, strict=False):
        for tensor in filter(tf.is_symbolic_tensor, (y, dy)):
            tensor.set_shape(known.shape)
    if request.name != request.op.name or (request.steps and request.recipe.residual is not None):
        shapes = (d if d is not None else y for d, y in zip(upstream, op.outputs, strict=True))
        request = request._replace(outputs=tuple(Output(sizes_of(_dense(y))) for y in shapes))
        return [*_plain_gradients(request, *upstream), None]
    operands, skipped = request.operands, compat.skipped_inputs(op)
    wanted = request.with_tensors([i not in skipped for i in range(len(op.inputs))])
    needed = [bool(need) for need in wanted.operands]
    recipe = request.recipe if request.steps else None
    needed[0] = any(wanted.recipe.tensors) if recipe else needed[0]
    dy = tf.zeros_like(op.outputs[0]) if upstream[0] is None else _dense(upstream[0])
    sums = request.name == "sample_norm" and len(upstream) > SUM
    up = Upstream(dy, _dense(upstream[SUM]) if sums else None, sizes_of(operands[0]), needed)
    application = Application(request.op, request.steps)
    tensors = [*operands, *(recipe.tensors if recipe else ())]
    dx, *others = application.backward(run, application.keep(tensors, op.outputs, needed), up)
    found = [*(_unmade(recipe, dx, up.shape) if recipe else [dx]), *others]
    return [*(g for g, x in zip(found, request.inputs, strict=True) if x is not None), None]


def _unmade(recipe: Recipe, dy: Any, shape: Any) -> list[Any]:
    """The gradients of a recipe's tensors. It has no residual."""
    (epsilon, activation, batch_statistics), dgate = recipe.steps, None
    if dy is None:
        return [None] * len(recipe.tensors)
    up = Upstream(dy, None, shape, [True] * 5)
    if recipe.gate is not None:
        gating = Application(Gating(), recipe.steps)
        kept = [None, recipe.gate, *recipe._replace(gate=None).tensors]
        dy, dgate, *_ = gating.backward(run, kept, up)
    found = [dy, *[None] * 4]
    if recipe.mean is not None:
        norm = Normalization(-1, epsilon, activation, batch_statistics)
        found = list(norm.backward(run, recipe.tensors[:5], up._replace(dy=dy))[:5])
    elif activation != LINEAR:
        (found[0],) = run(Activating(activation).gradient(recipe.x, dy))
    return [*found, None, dgate]
