"""Saves work on the statistics of batch norms in training."""

from keras_fastnorm.graph.types import Graph, Node, Value
from keras_fastnorm.ops.activations import LINEAR
from keras_fastnorm.ops.batch_norm import BatchNorm
from keras_fastnorm.ops.cancelled_bias import CancelledBiases
from keras_fastnorm.ops.conv import Conv
from keras_fastnorm.ops.moving_average import MovingAverage
from keras_fastnorm.passes.editor import Editor, Target, changed

_BIAS, _BETA = 2, 4  # their places among a convolution's inputs, and among a norm's


def merge_updates(graph: Graph, target: Target) -> Graph:
    """Merges the moving-average updates into one last node. No graph reads what it updates."""
    updates = [node for node in graph.nodes if isinstance(node.op, MovingAverage)]
    if not updates or not target.table:
        return graph
    merged = Node(MovingAverage(), tuple(x for node in updates for x in node.inputs), ())
    others = (node for node in graph.nodes if not isinstance(node.op, MovingAverage))
    return graph._replace(nodes=(*others, merged))


def from_convolutions(graph: Graph, target: Target) -> Graph:
    """A convolution takes its output's mean and variance while that is in the cache."""
    changes: dict[int, Node] = {}
    for conv, norm in _pairs(graph):
        (y, *moments), op = norm.outputs, norm.op
        giving = changed(conv, gives_moments=True)._replace(outputs=(*conv.outputs, *moments))
        free = id(conv) not in changes and not op.synchronized
        if free and target.route(norm) == "native" and target.supports(giving, conv):
            changes[id(conv)] = giving
            changes[id(norm)] = changed(norm, dict(enumerate(moments, 1)))._replace(outputs=(y,))
    return graph._replace(nodes=tuple(changes.get(id(node), node) for node in graph.nodes))


def cancel_biases(graph: Graph, target: Target) -> Graph:
    """Skips a convolution's bias where the next norm cancels it, and adding it costs a pass."""
    if target.route(Node(CancelledBiases(), (), ())) == "stock":
        return graph
    editor, changes = Editor(graph), {}
    found: dict[int, tuple[Value, Value, Value]] = {}  # by the norm's mean: beta, bias, new beta
    inputs = {x.id for x in graph.inputs}
    for conv, norm in _pairs(graph):
        bias, beta = conv.inputs[_BIAS], norm.inputs[_BETA]
        direct = conv.op.activation == LINEAR and editor.is_used_once(conv.outputs[0])
        fits = bias and direct and bias.dtype == "float32"
        if fits and {bias.id, beta.id} <= inputs and target.route(conv) == "framework":
            found[norm.outputs[1].id] = beta, bias, editor.like(beta, learns=True)
            changes[id(conv)] = changed(conv, {_BIAS: None}, activation=LINEAR)
            changes[id(norm)] = changed(norm, {_BETA: found[norm.outputs[1].id][2]})
    if not found:
        return graph
    *nodes, update = (changes.get(id(node), node) for node in graph.nodes)
    betas, biases, results = zip(*found.values(), strict=True)
    means = enumerate(update.inputs)
    update = changed(update, {i + 2: found[x.id][1] for i, x in means if x and x.id in found})
    editor.add(Node(CancelledBiases(), (*betas, *biases), results), *nodes, update)
    return editor.graph()


def _pairs(graph: Graph) -> list[tuple[Node, Node]]:
    """Each (convolution, norm) where the norm still computes the statistics of its channels."""
    made = {node.outputs[0].id: node for node in graph.nodes if isinstance(node.op, Conv)}
    norms = (node for node in graph.nodes if isinstance(node.op, BatchNorm) and not node.inputs[1])
    last = (node for node in norms if node.op.axis == len(node.inputs[0].shape) - 1)
    return [(made[node.inputs[0].id], node) for node in last if node.inputs[0].id in made]
