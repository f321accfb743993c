"""Runs a Functional graph with each norm's add and activation inside the norm's kernel.

Only an output with a single use is merged, so nothing is computed twice, and whatever is used
elsewhere keeps its value and its gradient.
"""

import collections
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import keras

from keras_fastnorm import patches
from keras_fastnorm.compat import graph_api, keras_api
from keras_fastnorm.conversion import followers, norms, sources
from keras_fastnorm.conversion.pending import Outcome, Pending
from keras_fastnorm.ops.routes import Route


class Step(NamedTuple):
    node: Any
    users: list[Any]  # the nodes that take its first output, and None if the graph returns it
    expired: list[int]  # the tensors that no later step needs

    @property
    def sole_user(self) -> Any:
        return self.users[0] if len(self.users) == 1 else None


def plan(graph: keras.Function) -> list[Step]:
    nodes = graph_api.nodes_of(graph)
    users: dict[int, list[Any]] = collections.defaultdict(list)
    for node in nodes:
        for tensor in node.input_tensors:
            users[id(tensor)].append(node)
    for tensor in graph.outputs:
        users[id(tensor)].append(None)
    expired = collections.defaultdict(list)
    for key, takers in users.items():
        expired[takers[-1]].append(key)
    return [Step(node, users[id(node.outputs[0])], expired[node]) for node in nodes]


def install(graph: keras.Function) -> None:
    steps = plan(graph)
    stock = patches.stock(graph, graph_api.RUN)

    def run(inputs: Any, operation_fn: Any = lambda op: op, call_fn: Any = None) -> Any:
        flat = keras.tree.flatten(inputs)
        if (
            call_fn is not None
            or keras_api.in_torch_compile()
            or keras_api.in_symbolic_scope()
            or len(flat) != len(graph.inputs)
            or any(isinstance(x, keras.KerasTensor) for x in flat)  # as when it is cloned
        ):
            return stock(inputs, operation_fn=operation_fn, call_fn=call_fn)
        values = {id(tensor): x for tensor, x in zip(graph.inputs, flat, strict=True)}
        for step in steps:
            _run_step(step, values, graph, operation_fn)
        return graph_api.pack_outputs(graph, [values[id(tensor)] for tensor in graph.outputs])

    patches.install(graph, graph_api.RUN, run)


def _run_step(
    step: Step, values: dict[int, Any], graph: keras.Function, wrap: Callable[[Any], Any]
) -> None:
    node, user = step.node, getattr(step.sole_user, "operation", None)
    result = _merge(node, values, one_batch=len(graph.inputs) == 1)
    if result is None:
        operation = graph_api.operation_of(graph, node)
        args, kwargs = node.arguments.fill_in(values)
        if norms.is_converted(operation):
            result = norms.call_deferred(operation, lambda: wrap(operation)(*args, **kwargs))
        else:
            result = wrap(operation)(*args, **kwargs)
            if len(args) == 1:
                sources.note_padding(result, operation, args[0], user)
    if isinstance(result, Pending) and not _may_grow(result, step):
        result = _output(_closed(result, step), user)
    outputs = [result] if isinstance(result, Pending) else keras.tree.flatten(result)
    values.update(zip(map(id, node.outputs), outputs, strict=False))
    for key in step.expired:
        del values[key]


def _merge(node: Any, values: dict[int, Any], one_batch: bool) -> Pending | None:
    """Takes the node into a pending operand. All other pending operands are computed."""
    keys = [id(tensor) for tensor in node.input_tensors]
    waiting = [key for key in keys if isinstance(values[key], Pending)]
    if not waiting:
        return None
    for key in waiting[:-1]:
        values[key] = values[key].output()
    pending = values[waiting[-1]]
    others = [
        values[id(x)] if isinstance(x, keras.KerasTensor) else x
        for x in graph_api.operands(node)
        if id(x) != waiting[-1]
    ]
    merged = pending.merge(node.operation, others, one_batch)
    if merged.grew_from(pending):
        return merged
    values[waiting[-1]] = _output(merged, node.operation)
    return None


def _output(pending: Pending, sole_user: Any) -> Any:
    output = pending.output()
    sources.note_norm(output, pending, sole_user)
    return output


def _may_grow(pending: Pending, step: Step) -> bool:
    return pending.activation is None and step.sole_user is not None


def _closed(pending: Pending, step: Step) -> Pending:
    """Notes it if an add or an activation is left out because the output has other uses."""
    for operation in (user.operation for user in step.users if user and not pending.activation):
        kind = type(operation)
        second_add = kind in followers.ADDS and pending.residual is not None
        if kind in (*followers.LAYERS, *graph_api.FOLLOWER_OPS) and not second_add:
            return replace(pending, reason=f"{operation.name}'s input is used elsewhere")
    return pending


def predict(graph: keras.Function) -> Iterator[tuple[keras.Layer, Outcome]]:
    """What each converted norm would be fused with, from the graph's symbolic tensors."""
    waiting: dict[int, Pending] = {}
    for step in plan(graph):
        node, result = step.node, None
        keys = [id(tensor) for tensor in node.input_tensors if id(tensor) in waiting]
        for key in keys:
            pending = waiting.pop(key)
            if key == keys[-1]:
                others = [x for x in graph_api.operands(node) if id(x) != key]
                merged = pending.merge(node.operation, others, one_batch=False)
                if merged.grew_from(pending):
                    result = merged
                    continue
                pending = merged
            yield pending.layer, pending.outcome
        if norms.is_converted(node.operation) and not graph_api.is_observed(node.operation):
            result = Pending(node.operation, node.outputs[0], _never_run, Route("portable"))
        if result is not None and _may_grow(result, step):
            waiting[id(node.outputs[0])] = result
        elif result is not None:
            yield result.layer, _closed(result, step).outcome


def _never_run(*args: Any, **kwargs: Any) -> None:
    raise AssertionError("A prediction has no output.")
