"""Has the users of a norm, a costly activation or a gate recompute its output as their prologue.

The users save the tensors that the output was made from, which are saved anyway. So the output is
not kept for the backward pass, and in a trace it is never made.
"""

from keras_fastnorm.graph.types import Graph, Node, Value
from keras_fastnorm.ops.activate import Activate
from keras_fastnorm.ops.base import PROLOGUE_INPUTS, Prologue
from keras_fastnorm.ops.batch_norm import BatchNorm
from keras_fastnorm.ops.gate import Gate
from keras_fastnorm.passes.editor import Editor, Target, changed
from keras_fastnorm.passes.fuse import RESIDUAL

_Plan = tuple[Prologue, tuple[Value | None, ...]]  # a prologue and its tensors


def inputs(graph: Graph, target: Target) -> Graph:
    if not target.context.recomputes:
        return graph
    editor = Editor(graph)
    kept = {n.inputs[0].id for n in graph.nodes if n.op.has_prologue or type(n.op) in RESIDUAL}
    plans: dict[int, _Plan] = {}
    for node in graph.nodes:
        plan = plans.get(node.inputs[0].id) if node.op.has_prologue else None
        node = node if plan is None else _recomputing(node, plan)
        own = _plan(node) if target.route(node) == "native" else None
        if own is not None and _may_drop(editor, target, node, own):
            # A sum is recomputed from its residual, which pays only if that is kept.
            residual = own[1][5]
            if residual is None or (residual.id in kept and residual.id not in plans):
                plans[node.outputs[0].id] = own
                node = changed(node, recomputed=True) if isinstance(node.op, BatchNorm) else node
        editor.add(node)
    return editor.graph()


def _plan(node: Node) -> _Plan | None:
    op = node.op
    if isinstance(op, BatchNorm) and not op.synchronized:
        x, *others = node.inputs
        tensors = x, *node.outputs[1:], *others[len(node.outputs) - 1 :], None
        last = op.axis == len(x.shape) - 1
        return (Prologue(op.epsilon, op.activation, op.training), tensors) if last else None
    if isinstance(op, Activate):
        return Prologue(activation=op.activation), (node.inputs[0], *[None] * 6)
    if not isinstance(op, Gate):
        return None
    x, gate, *before = node.inputs
    if op.prologue is None or any(before[-2:]):  # there is room for one gate, and no residual
        return Prologue(), (x, *[None] * (PROLOGUE_INPUTS - 2), gate)
    return op.prologue, (*before[:-1], gate)


def _recomputing(node: Node, plan: _Plan) -> Node:
    if isinstance(node.op, Gate) and any(plan[1][-2:]):
        return node
    return changed(node, prologue=plan[0])._replace(inputs=(*node.inputs, *plan[1]))


def _may_drop(editor: Editor, target: Target, node: Node, plan: _Plan) -> bool:
    """Whether every user of the output recomputes it, or else adds it and needn't keep it."""
    y, is_sum = node.outputs[0], plan[1][5] is not None

    def can(user: Node) -> bool:
        place, *others = (place for place, x in enumerate(user.inputs) if x and x.id == y.id)
        if others or place > 0:
            return not others and is_sum and RESIDUAL.get(type(user.op)) == place
        return user.op.has_prologue and target.supports(_recomputing(user, plan), user)

    worth = y.learns or target.context.prunes
    return worth and y.id not in editor.outputs and all(map(can, editor.users[y.id]))
