"""Fuses gradient accumulation into the backward kernel of a node whose input has later uses.

The node returns its input as an extra output, which the later uses read. So their gradient
reaches the node's backward kernel, which adds it to its own.
"""

from keras_fastnorm.graph.types import Graph, Value
from keras_fastnorm.passes.editor import Editor, Target, changed, giving


def gradients(graph: Graph, target: Target) -> Graph:
    if target.context.compiled:  # a compiler sums gradients in its own loops
        return graph
    editor = Editor(graph)
    latest: dict[int, Value] = {}
    for old in graph.nodes:
        places = enumerate(old.own_inputs)
        node = changed(old, {place: latest[x.id] for place, x in places if x and x.id in latest})
        if old.op.can_accumulate and not old.op.accumulates and (x := old.inputs[0]).learns:
            users = editor.users[x.id]
            has_later_uses = users[-1] is not old and sum(user is old for user in users) == 1
            fused = giving(changed(node, accumulates=True), node.outputs[0], editor.like(x))
            # A user's code may ask for the gradient of an output, which must then be whole.
            if has_later_uses and x.id not in editor.outputs and target.supports(fused, node):
                node, latest[x.id] = fused, fused.outputs[-1]
        editor.add(node)
    return editor.graph()
