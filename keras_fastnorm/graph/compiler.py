"""From recorded calls to a program: builds their graph, runs the passes, and binds the kernels."""

import collections
import functools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_fastnorm import passes
from keras_fastnorm.backends import BACKEND
from keras_fastnorm.graph import program
from keras_fastnorm.graph.program import Program
from keras_fastnorm.graph.reading import Template, named
from keras_fastnorm.graph.types import OBJECT, Graph, Node, Value
from keras_fastnorm.ops import kernels
from keras_fastnorm.ops.activations import Activation
from keras_fastnorm.ops.base import Output
from keras_fastnorm.ops.batch_norm import BatchNorm
from keras_fastnorm.ops.call import Call
from keras_fastnorm.ops.kernels import Context, Route
from keras_fastnorm.passes import precision
from keras_fastnorm.passes.editor import Target
from keras_fastnorm.passes.precision import Precision
from keras_fastnorm.patching import undo_log

_MOST_CACHED_STEPS = 20_000  # for one model, over all the shapes and modes that it has met


class Key(NamedTuple):
    """The cache key: everything that a program depends on."""

    # For each call: its nodes, its operands' ids, and the id that its own values start at.
    calls: tuple[tuple[Template, tuple[int, ...], int], ...]
    outputs: tuple[int, ...]
    inputs: tuple[int, ...]  # the ids of the input tensors and variables
    learning: tuple[bool, ...]  # for each input, whether it needs a gradient
    context: Context
    route: str  # the forced route or "auto"; or "stock" for no kernel of ours at all
    precision: Precision | None


@BACKEND.constant
def program_for(owner: Any, key: Key) -> Program:
    """The cached program for `key`, compiled on a miss. The cache lives on `owner`."""
    cache = undo_log.memory(owner).setdefault("programs", {})
    if (found := cache.get(key)) is None:
        if sum(len(each.steps) + 10 for each in list(cache.values())) > _MOST_CACHED_STEPS:
            cache.clear()
        found = cache[key] = compile_calls(key)
    return found


def compile_calls(key: Key) -> Program:
    kernels.check_forced(BACKEND.kernels[BatchNorm], keras.backend.backend())
    target = Target({} if key.route == "stock" else BACKEND.kernels, key.context)
    recorded, stock_calls = _build(key)
    graph = precision.casts(recorded, key.precision, target) if key.precision else recorded
    raw = precision.raw_values(recorded, key.precision.raw) if key.precision else ()
    has_casts = graph.nodes != recorded.nodes
    graph, reasons = _with_stock_calls(
        passes.optimize(graph, target), recorded, stock_calls, target
    )
    bound = program.bind(graph, target, reasons)
    return bound._replace(raw=frozenset(raw), has_casts=has_casts, recorded=recorded.nodes)


def _build(key: Key) -> tuple[Graph, list[Node]]:
    """The graph, and for each call the one node that would run Keras' own code for it."""
    learning = {index for index, learns in zip(key.inputs, key.learning, strict=True) if learns}
    values: dict[int, Value] = {}
    nodes, stock_calls = [], []
    for call, (template, operands, start) in enumerate(key.calls):
        count = len(operands)

        def number(x: Any, learns: bool = False) -> Any:
            if x is None:
                return None
            index = operands[x.id] if x.id < count else start + x.id - count  # noqa: B023
            if index not in values:
                learns = learns or index in learning
                values[index] = Value(index, named(x.shape, index), x.dtype, x.is_weight, learns)
            return values[index]

        for kind, attributes, own_inputs, own_outputs in template.nodes:
            op, inputs = kind(**dict(attributes)), tuple(map(number, own_inputs))
            if op.activation.kinks:
                op = replace(op, activation=_with_slopes(op.activation))
            learns = any(x.learns for x in inputs if x)
            learns |= isinstance(op, Call) and op.has_weights and key.context.differentiated
            nodes.append(Node(op, inputs, tuple(number(y, learns) for y in own_outputs), call))
        results = tuple(map(number, template.results))
        inputs = Value(start, (), OBJECT), *map(number, template.operands)
        op = Call(results=tuple(Output(y.shape, y.dtype) for y in results))
        stock_calls.append(Node(op, inputs, results, call))
    return Graph(tuple(nodes), tuple(values[index] for index in key.outputs)), stock_calls


def _with_stock_calls(
    graph: Graph, recorded: Graph, stock_calls: list[Node], target: Target
) -> tuple[Graph, dict[int, Route]]:
    """Puts Keras' own code back for calls that no pass changed and no kernel takes; tells why."""
    before, after = _by_call(recorded), _by_call(graph)
    reasons = {}
    for call, nodes in after.items():
        same = [(n.op, n.outputs) for n in nodes] == [
            (n.op, n.outputs) for n in before.get(call, ())
        ]
        if same:
            found = [target.select(node) for node in nodes]
            if not any(kernel for kernel, _ in found):
                reasons[call] = max((route for _, route in found), key=lambda r: len(r.reason))
    kept = (n for n in graph.nodes if n.call not in reasons or n is after[n.call][-1])
    nodes = [
        stock_calls[n.call] if n.call in reasons and not _is_whole_call(after[n.call]) else n
        for n in kept
    ]
    return graph._replace(nodes=tuple(nodes)), reasons


def _is_whole_call(nodes: list[Node]) -> bool:
    return len(nodes) == 1 and isinstance(nodes[0].op, Call)


def _by_call(graph: Graph) -> dict[int, list[Node]]:
    found = collections.defaultdict(list)
    for node in graph.nodes:
        if node.call >= 0:
            found[node.call].append(node)
    return found


@functools.lru_cache(maxsize=256)
def _with_slopes(activation: Activation) -> Activation:
    """The activation with its slopes at the kinks, measured by differentiating Keras' formula."""

    def measure() -> Activation:
        z = ops.convert_to_tensor(activation.kinks, "float32")
        (slopes,) = BACKEND.pullback(activation.__call__, [z], ops.ones_like(z))
        lower, upper = map(float, ops.convert_to_numpy(slopes))
        return activation._replace(kink_slopes=(lower, upper))

    # A new thread is outside the user's traces, tapes and scopes.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(measure).result()
