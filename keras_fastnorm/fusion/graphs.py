"""Runs a Functional graph by its plan."""

from collections.abc import Callable
from typing import Any

import keras

from keras_fastnorm.backends import BACKEND
from keras_fastnorm.changes import ledger
from keras_fastnorm.compat import graph_api, keras_api
from keras_fastnorm.fusion import plan, run
from keras_fastnorm.fusion.patterns import Block
from keras_fastnorm.ops.tensors import is_dense

_Wrap = Callable[[Any], Any]


def install(graph: keras.Function) -> bool:
    def run_graph(inputs: Any, operation_fn: _Wrap = lambda op: op, call_fn: Any = None) -> Any:
        flat = keras.tree.flatten(inputs)
        if (
            call_fn is not None
            or BACKEND.is_compiling()
            or keras_api.in_symbolic_scope()
            or len(flat) != len(graph.inputs)
            or any(isinstance(x, keras.KerasTensor) for x in flat)  # as when it is cloned
        ):
            stock = ledger.stock(graph, graph_api.RUN)
            return stock(inputs, operation_fn=operation_fn, call_fn=call_fn)
        values = {id(tensor): x for tensor, x in zip(graph.inputs, flat, strict=True)}
        for step in plan.plan_of(graph):
            _run_step(step, values, operation_fn, one_batch=len(flat) == 1)
        return graph_api.pack_outputs(graph, [values[id(tensor)] for tensor in graph.outputs])

    return ledger.patch(graph, graph_api.RUN, run_graph)


def _run_step(step: plan.Step, values: dict[int, Any], wrap: _Wrap, one_batch: bool) -> None:
    done = 0
    # Asked again, since a user's layer or hook may have changed this one's a moment ago.
    if step.block is not None and plan.holds(step):
        done = _run_block(step.block, values, wrap, one_batch)
    for call in step.calls[done:]:
        args, kwargs = call.node.arguments.fill_in(values)
        outputs = keras.tree.flatten(wrap(call.operation)(*args, **kwargs))
        values.update(zip(map(id, call.node.outputs), outputs, strict=False))
    for key in step.expired:
        values.pop(key, None)


def _run_block(block: Block, values: dict[int, Any], wrap: _Wrap, one_batch: bool) -> int:
    """Returns how many of the block's calls it has done."""
    x, residual = (
        values[id(operand)] if isinstance(operand, keras.KerasTensor) else operand
        for operand in (block.calls[0].operands[0], block.residual)
    )
    if not _is_plain(x) or (block.residual is not None and not _is_plain(residual)):
        return 0
    training = block.norm and graph_api.training_for(block.norm.node, wrap)
    y, ran = run.block(block, run.Arguments(x, residual, training, None, True, one_batch))
    values[id(ran.calls[-1].node.outputs[0])] = y
    return len(ran.calls)


def _is_plain(x: Any) -> bool:
    """Only a layer's own `__call__` knows how to pass a mask on."""
    return keras.ops.is_tensor(x) and is_dense(x) and keras_api.get_mask(x) is None
