"""Reads the loop of an `LSTM` or a `GRU` into nodes, as a graph of its own."""

import functools
from typing import Any, NamedTuple

import keras
from keras import activations, ops

from keras_fastnorm.compat import keras_api, recurrent_api
from keras_fastnorm.graph import guards, reading
from keras_fastnorm.graph.recorder import Recorder
from keras_fastnorm.graph.types import Value
from keras_fastnorm.ops import conv, tensors
from keras_fastnorm.ops.base import Output, plus
from keras_fastnorm.ops.builder import Builder
from keras_fastnorm.ops.call import Call
from keras_fastnorm.ops.recurrent import Recurrent
from keras_fastnorm.patching import undo_log


class Operands(NamedTuple):
    x: Any
    h: Any
    c: Any = None
    mask: Any = None
    input_factors: Any = None  # dropout's
    factors: Any = None  # recurrent dropout's


def why_stock(layer: Any) -> str:
    """Why our kernel can't run an `RNN` with these settings; or "" if it can."""
    cell = layer.cell
    if recurrent_api.CELLS.get(type(layer)) is not type(cell):
        if isinstance(layer, tuple(recurrent_api.CELLS)) and type(layer) not in recurrent_api.CELLS:
            return f"a subclass ({type(layer).__name__})"
        return f"no kernel for a {type(cell).__name__} in an RNN"
    if why := guards.watcher(cell) or guards.alteration(cell):
        return f"its cell {why}"
    if not keras_api.is_stock(getattr(type(layer), recurrent_api.LOOP)):
        return f"it has its own `{recurrent_api.LOOP}`"
    if cell.activation is not activations.tanh and cell.activation is not activations.relu:
        return "no kernel for an activation other than tanh and relu"
    if cell.recurrent_activation is not activations.sigmoid:
        return "no kernel for a recurrent activation other than sigmoid"
    if cell.compute_dtype != "float32" or cell.variable_dtype != "float32":
        return f"no kernel for {cell.dtype_policy.name}"
    if not all([tensors.is_number(r) and r < 1 for r in (cell.dropout, cell.recurrent_dropout)]):
        return "its rate of dropout is not a number below 1"
    return "it asks for cuDNN" if layer.use_cudnn is True else ""


def record(recorder: Recorder, layer: Any, given: Operands, training: Any) -> list[Any] | str:
    """Records the loop. Returns its output and any states needed, or why it can't be read."""
    operands = recorder.operands([x for x in given if x is not None], with_masks=True)
    if operands is None:
        return "its input is not a dense tensor"
    builder = Builder(tuple([x.type for x in operands]), training)
    values = iter(builder.operands)
    own = Operands(*[None if x is None else next(values) for x in given])
    if why := _why_unfit(layer, own):
        return why
    builder.constant(functools.partial(_stock, layer, given, training))
    found = reading.built(builder, _nodes(builder, layer, own))
    found = found._replace(template=found.template._replace(is_list=True))
    results: list[Any] = recorder.record(layer, found, operands)
    return results


def _why_unfit(layer: Any, given: Operands) -> str:
    (width, _), units = layer.cell.kernel.shape, layer.cell.units
    if given.x.dtype != "float32" or given.x.shape[2:] != (width,):
        return "its input has an unexpected shape or dtype"
    batch, steps, _ = given.x.shape
    shapes = [(state.shape, (batch, units)) for state in (given.h, given.c) if state]
    for found, expected in [*shapes, *([(given.mask.shape, (batch, steps))] if given.mask else [])]:
        pairs = zip(tensors.known(found), tensors.known(expected), strict=False)
        if len(found) != 2 or any([None not in pair and pair[0] != pair[1] for pair in pairs]):
            return "its mask or a state has an unexpected shape"
    # With `unroll` and a mask, the backends differ from each other and from their rolled loops.
    return "no kernel for `unroll` with a mask" if layer.unroll and given.mask else ""


def _nodes(builder: Builder, layer: Any, given: Operands) -> tuple[Value, ...]:
    def call(function: Any, shapes: Any, *inputs: Any) -> tuple[Value, ...]:
        op = Call(results=tuple([Output(shape, "float32") for shape in shapes]))
        return builder.add(op, builder.constant(function), *inputs)

    cell, (x, h, c, mask, input_factors, factors) = layer.cell, given
    kernel, weights = builder.weight(cell.kernel), builder.weight(cell.recurrent_kernel)
    bias, recurrent_bias = builder.weight(cell.bias) if cell.use_bias else None, None
    if bias is not None and len(bias.shape) == 2:
        bias, recurrent_bias = call(ops.unstack, [bias.shape[1:]] * 2, bias)
    if input_factors is not None and len(input_factors.shape) == 3:
        shape = (*x.shape[:2], kernel.shape[1])
        (product,) = call(_product_by_gate, [shape], x, input_factors, kernel, bias)
    else:
        (x,) = (x,) if input_factors is None else call(_dropped, [x.shape], x, input_factors)
        product = conv.dense(builder, x, kernel, bias)
    repeats = "state" if recurrent_api.SHOWS_MASKED_STATE else "repeats"
    op = Recurrent(
        relu=cell.activation is activations.relu,
        reset_after=c is None and bool(cell.reset_after),
        backwards=bool(layer.go_backwards),
        sequences=bool(layer.return_sequences),
        states=_states_needed(layer),
        masked_output="zeros" if layer.zero_output_for_mask else repeats,
        keeps_trace=bool(builder.training),
    )
    y = builder.add(op, product, weights, recurrent_bias, h, c, mask, factors)[0]
    if op.sequences and not op.states:
        return (y,)
    state = (x.shape[0], cell.units)
    shapes = [(*x.shape[:2], cell.units) if op.sequences else state, *[state] * op.states]
    return call(functools.partial(_apart, op), shapes, y)


def _states_needed(layer: Any) -> int:
    return len(layer.state_size) if layer.return_state or layer.stateful else 0


def _dropped(x: Any, factors: Any) -> Any:
    return x * factors[:, None]


def _product_by_gate(x: Any, factors: Any, kernel: Any, bias: Any) -> Any:
    parts = enumerate(ops.split(kernel, factors.shape[0], -1))
    products = [ops.matmul(_dropped(x, factors[gate]), part) for gate, part in parts]
    return plus(ops.concatenate(products, -1), bias)


def _apart(op: Recurrent, y: Any) -> list[Any]:
    if not op.sequences:
        return [y[:, row] for row in range(1 + op.states)]
    return [y[:, : -op.states], *[y[:, row] for row in range(-op.states, 0)]]


def _stock(layer: Any, given: Operands, training: Any, *_: Any) -> list[Any]:
    states = [state for state in (given.h, given.c) if state is not None]
    loop = undo_log.stock(layer, recurrent_api.LOOP)
    last, outputs, states = loop(given.x, states, given.mask, training)
    states = keras.tree.flatten(states)[: _states_needed(layer)]
    return [outputs if layer.return_sequences else last, *states]
