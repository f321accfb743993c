"""A graph whose nodes are bound to kernels, and the one executor that runs it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from keras_fastnorm.backends import BACKEND
from keras_fastnorm.compat import keras_api
from keras_fastnorm.graph.types import Graph, Node
from keras_fastnorm.ops import launches
from keras_fastnorm.ops.kernels import Route, Withdrawn
from keras_fastnorm.passes.editor import Target


class Step(NamedTuple):
    node: Node
    forward: Callable[..., Sequence[Any]] | None  # a kernel's, or None for the op's reference
    route: Route
    inputs: tuple[int, ...]  # -1 for one that is left out
    outputs: tuple[int, ...]
    expired: tuple[int, ...]  # the values that no later step needs


class Program(NamedTuple):
    graph: Graph
    steps: tuple[Step, ...]
    weights: tuple[int, ...]  # the inputs that are variables
    size: int  # how many values it numbers
    notable: tuple[int, ...]  # the calls that a pass has labelled, or left a reason on
    raw: frozenset[int] = frozenset()  # the values not yet through a layer with weights
    has_casts: bool = False  # whether the precision pass changed anything
    recorded: tuple[Node, ...] = ()  # the nodes before any pass

    def __str__(self) -> str:
        return "\n".join(f"{step.node}  # {step.route}" for step in self.steps)


def bind(graph: Graph, target: Target, reasons: dict[int, Route]) -> Program:
    """Selects each node's kernel. `reasons` has the route of each call left to Keras' code."""
    last_use = {
        x.id: place for place, n in enumerate(graph.nodes) for x in (*n.outputs, *n.inputs) if x
    }
    for y in graph.outputs:
        del last_use[y.id]
    expired: list[list[int]] = [[] for _ in graph.nodes]
    for key, place in last_use.items():
        expired[place].append(key)
    steps = []
    for node, done in zip(graph.nodes, expired, strict=True):
        kernel, route = target.select(node)
        inputs = tuple(-1 if x is None else x.id for x in node.inputs)
        outputs = tuple(y.id for y in node.outputs)
        route = reasons.get(node.call, route).noting(getattr(node.op, "reason", ""))
        forward = kernel.forward if kernel else None
        steps.append(Step(node, forward, route, inputs, outputs, tuple(done)))
    weights = tuple(x.id for x in graph.inputs if x.is_weight)
    notable = [note.call for note in graph.notes if note.call == note.other and note.text]
    notable += [node.call for node in graph.nodes if getattr(node.op, "reason", "")]
    size = 1 + max(*last_use, *(y.id for y in graph.outputs), 0)
    return Program(graph, tuple(steps), weights, size, tuple(notable))


def run(program: Program, values: list[Any], callees: Sequence[Any]) -> None:
    """Runs a program in place on `values`, indexed by id: inputs before, outputs after."""
    values += [None] * (program.size + 1 - len(values)) or [None]
    weights = keras_api.tensors_of([values[key] for key in program.weights])
    for key, tensor in zip(program.weights, weights, strict=True):
        values[key] = tensor
    names_ops = BACKEND.names_ops()
    for node, forward, _, inputs, outputs, expired in program.steps:
        tensors = [values[key] for key in inputs]
        if names_ops and node.call >= 0:
            with keras_api.name_scope(callees[node.call]):
                results = run_node(node, forward, tensors)
        else:
            results = run_node(node, forward, tensors)
        for key, y in zip(outputs, results, strict=False):
            values[key] = y
        for key in expired:
            values[key] = None
        tensors, results, y = [], (), None  # or they would outlive their last use


def run_node(node: Node, forward: Any, tensors: list[Any]) -> Sequence[Any]:
    op = node.op
    if forward is not None:
        try:
            return forward(op, *tensors)
        except Withdrawn:
            tensors = list(launches.split(op, tensors)[0])
    results: Sequence[Any] = op.reference(*tensors)
    return [*results, tensors[0]] if op.accumulates and op.returns_x else results
