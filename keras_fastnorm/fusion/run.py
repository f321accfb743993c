"""The executor: runs one block, on the best kernels for the here and now."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import keras

from keras_fastnorm.backends import BACKEND
from keras_fastnorm.changes import ledger
from keras_fastnorm.compat import keras_api
from keras_fastnorm.fusion import patterns, specs
from keras_fastnorm.fusion.patterns import Block, Stop
from keras_fastnorm.ops.epilogue import LINEAR, Epilogue
from keras_fastnorm.ops.kernels import Route, Withdrawn
from keras_fastnorm.ops.norm import Backlog, Norm, NormKernel
from keras_fastnorm.ops.tensors import read, static_shape

_ORIGIN = "_keras_fastnorm_origin"


class Arguments(NamedTuple):
    x: Any
    residual: Any = None
    training: Any = None
    mask: Any = None
    # Whether the block stands in for its layers' `__call__`s, instead of running inside one.
    bypasses: bool = False
    one_batch: bool = False  # whether all tensors come from one input of the model
    backlog: Backlog | None = None
    recipe: Any = None  # of x
    trail: list["Ran"] | None = None  # gets an entry for the producer, and one for the norm


class Outcome(NamedTuple):
    y: Any
    block: Block  # that y is of: without followers, if they don't fit
    recipe: Any = None  # of y, where the next layer may make it again


class Ran(NamedTuple):
    kernel: Any  # None for Keras' own code
    spec: Any
    choice: ledger.Choice


class Origin(NamedTuple):
    """How a traced tensor was made. Making it again, or with more in it, costs one op."""

    block: Block
    kernel: NormKernel
    route: Route
    norm: Norm
    saved: Any


def origin_of(tensor: Any) -> Origin | None:
    return getattr(tensor, _ORIGIN, None) if BACKEND.is_traced(tensor) else None


def block(block: Block, given: Arguments) -> Outcome:
    x, bias = convolve(block, given) if block.producer else (given.x, None)
    if block.norm is None:
        return Outcome(x, block)
    if block.followers and block.residual is not None and len(block.norm.operands) == 1:
        add = block.followers[0]
        if why := patterns.misfit(add, x, given.residual, block.norm.role.dtype):
            cut = Block(block.padding, block.producer, block.norm, stop=Stop(add.operation, why))
            block, given = cut, given._replace(residual=None)
    return _normalize(block, x, bias, given)


def extended(origin: Origin, longer: Block, y: Any) -> Any:
    """The output of a block that is one call longer than the one which gave y."""
    assert origin.kernel.extend is not None
    epilogue = origin.norm.epilogue
    if longer.activation is None:
        epilogue = _epilogue(longer, origin.norm.x, Arguments(y, longer.residual))
    norm = replace(origin.norm, epilogue=epilogue._replace(activation=longer.activation or LINEAR))
    if longer.activation != LINEAR:
        y = origin.kernel.extend(norm, origin.saved, y)
    return _finish(y, origin._replace(block=longer, norm=norm))


def _entering(layer: keras.Layer, x: Any, given: Arguments) -> Any:
    return keras_api.entered(layer, x) if given.bypasses else contextlib.nullcontext(x)


def convolve(block: Block, given: Arguments) -> tuple[Any, Any]:
    """Gives the producer's output, and its bias if that is left to the norm."""
    assert block.producer is not None
    layer, bias = block.producer.operation, None
    with _entering(layer, given.x, given) as x:
        context = BACKEND.context(
            [x, keras_api.stored_kernel(layer)], keras_api.called_for_training()
        )
        kernel, conv, route = specs.choose_conv(block, x, _remaker(x), context)
        if kernel and x is given.x:
            conv.recipe = given.recipe
        if kernel and kernel.bias_is_a_pass and _norm_takes_bias(block):
            (bias,), conv.bias = keras_api.values_of([conv.bias]), None
        choice = block.producer_choice(route, kernel is not None)
        # Inference that no kernel is meant for says nothing of how the layer trains.
        if (kernel or route.reason) and not BACKEND.is_compiling():
            ledger.note_choice(layer, choice)
        if given.trail is not None:
            given.trail.append(Ran(kernel, conv, choice))
        if kernel is None:
            y = ledger.stock(layer, "call")(block.padding.operation(x) if block.padding else x)
            return y, None
        y = kernel.forward(conv)
        return y if layer.activation is None else layer.activation(y), bias


def _norm_takes_bias(block: Block) -> bool:
    assert block.producer is not None
    linear = block.producer.operation.activation in (None, keras.activations.linear)
    return linear and block.norm is not None and block.norm.operation.axis in (-1, 3)


def _remaker(x: Any) -> Callable[[], Any] | None:
    origin = origin_of(x)
    if origin is None or origin.norm.epilogue.residual is not None:
        return None
    recompute = origin.kernel.recompute
    return None if recompute is None else lambda: recompute(origin.norm, origin.saved)


def _normalize(block: Block, x: Any, bias: Any, given: Arguments) -> Outcome:
    assert block.norm is not None
    layer = block.norm.operation
    with _entering(layer, x, given) as x:
        x = keras.ops.convert_to_tensor(x)
        norm = specs.norm_of(layer, x, given.training, given.mask, _epilogue(block, x, given))
        norm.bias, norm.backlog = bias, given.backlog
        context = BACKEND.context([x, norm.moving_mean], norm.called_for_training)
        kernel, route = specs.choose_norm(norm, context)
        try:
            y, saved, recipe = kernel.forward(norm)
        except Withdrawn:
            kernel, route = specs.choose_norm(norm, context)
            y, saved, recipe = kernel.forward(norm)
    if given.trail is not None:
        given.trail.append(Ran(kernel, norm, block.norm_choice(route)))
    y = _finish(y, Origin(block, kernel, route, norm, saved))
    return Outcome(y, block, recipe if block.recompute else None)


def _epilogue(block: Block, x: Any, given: Arguments) -> Epilogue:
    assert block.norm is not None
    activation = block.activation or LINEAR
    if given.residual is None:
        return Epilogue(None, activation)
    residual = read(keras.ops.convert_to_tensor(given.residual), block.norm.operation.compute_dtype)
    if len(block.norm.operands) > 1:  # the norm's own, which may never broadcast
        specs.check_residual(x, residual)
        return Epilogue(residual, activation)
    shape = static_shape(x) or ()
    return Epilogue(residual, activation, None in shape, given.one_batch and None not in shape[1:])


def _finish(y: Any, origin: Origin) -> Any:
    assert origin.block.norm is not None
    if not BACKEND.is_compiling() and not keras_api.in_symbolic_scope():
        ledger.note_choice(origin.block.norm.operation, origin.block.norm_choice(origin.route))
    # Not eagerly: nothing is pruned there, and a tape keeps every op's output.
    if origin.block.recompute and origin.kernel.recompute and BACKEND.is_traced(y):
        setattr(y, _ORIGIN, origin)
    return y
