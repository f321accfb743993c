"""What a converted layer runs when someone calls it: a user's `call`, or a graph that must.

No graph tells what follows, so each call is a block of its own and gives its real output. While
TensorFlow traces, that output carries its origin, and the patterns grow the block as the next
layers are called. The outputs that this leaves unused are pruned.
"""

import functools
from dataclasses import replace
from typing import Any

import keras

from keras_fastnorm.compat import keras_api
from keras_fastnorm.fusion import patterns, roles, run, run_producer, turn
from keras_fastnorm.fusion.patterns import Block, Call
from keras_fastnorm.fusion.roles import Kind, Role
from keras_fastnorm.ops.epilogue import Activation
from keras_fastnorm.ops.kernels import Route
from keras_fastnorm.patching import undo_log


def install(layer: keras.Layer) -> bool:
    """For a stock batch norm, producer, add or activation. Returns whether anything changed."""
    follows = type(layer) in roles.FOLLOWERS
    call = _follower if follows else _producer if type(layer) in roles.PRODUCERS else _norm
    return undo_log.patch(layer, "call", functools.partial(call, layer))


def normalize(
    layer: keras.Layer, given: turn.Arguments, activation: Activation | None = None
) -> Any:
    operands = [given.x] if given.residual is None else [given.x, given.residual]
    call = Call(layer, Role(Kind.NORM, dtype=layer.compute_dtype), operands)
    block = Block(norm=call, residual=given.residual, activation=activation)
    return run.normalize(block, given).y


def _stays_stock(layer: keras.Layer) -> bool:
    if keras_api.in_symbolic_scope():
        return True
    altered = roles.alteration(layer)
    if altered:
        turn.note(layer, undo_log.Choice(Route("stock", f"it {altered}")))
    return bool(altered)


def _norm(layer: keras.Layer, inputs: Any, training: Any = None, mask: Any = None) -> Any:
    if _stays_stock(layer):
        return undo_log.stock(layer, "call")(inputs, training=training, mask=mask)
    return normalize(layer, turn.Arguments(inputs, None, training, mask))


def _producer(layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
    others = [value for name, value in kwargs.items() if name != "training"]
    plain = len(args) == 1 and keras.ops.is_tensor(args[0]) and all(x is None for x in others)
    if _stays_stock(layer) or not plain:
        return undo_log.stock(layer, "call")(*args, **kwargs)
    block = Block(producer=Call(layer, Role(roles.PRODUCERS[type(layer)]), args))
    origin = run.origin_of(args[0])
    made = run_producer.produce(block, turn.Arguments(args[0], recipe=origin and origin.recipe))
    assert made is not None
    return made.y


def _follower(layer: keras.Layer, inputs: Any) -> Any:
    listed = isinstance(inputs, list | tuple)
    operands = list(inputs) if listed else [inputs]
    for index, operand in reversed(list(enumerate(operands))):
        origin = run.origin_of(operand)
        if origin is None or listed != isinstance(layer, keras.layers.Add):
            continue
        call = Call(layer, roles.role_of(layer), operands)
        block = patterns.grow(replace(origin.block, stop=None), call, index)
        if patterns.has_grown(block, call):
            return run.extended(origin, block, operand)
        if block.norm and block.stop:
            undo_log.note_choice(block.norm.operation, block.norm_choice(origin.route))
    return undo_log.stock(layer, "call")(inputs)
