"""Where tensors can change in place, keeps those that our kernels save apart from a user's.

Keras' own code saves other tensors than ours does, and whatever it lets a user change, we must.
"""

from keras_fastnorm.graph.types import OBJECT, Graph, Node, Value
from keras_fastnorm.ops.activations import LINEAR
from keras_fastnorm.ops.batch_norm import BatchNorm
from keras_fastnorm.ops.copy import Copy
from keras_fastnorm.passes.editor import Editor, Target, changed, giving


def around_saved_tensors(graph: Graph, target: Target) -> Graph:
    if target.route(Node(Copy(), (), ())) == "stock":
        return graph
    editor = Editor(graph)
    inner: set[int] = set()  # the values that are sure to be no view of an input
    private: dict[int, Value] = {}  # what our own nodes read in a value's place
    for node in graph.nodes:
        saves = bool(node.outputs) and node.outputs[0].learns and target.route(node) != "stock"
        for place, x in enumerate(node.inputs if saves else ()):
            # A later call in training moves a frozen norm's statistics.
            is_statistic = isinstance(node.op, BatchNorm) and place in (1, 2)
            may_change = x and x.dtype != OBJECT and (is_statistic or not x.is_weight)
            if may_change and x.id not in inner and x.id not in private:
                private[x.id] = editor.like(x)
                editor.add(Node(Copy(), (x,), (private[x.id],)))
        is_inner = saves or all(x.id in inner for x in node.inputs if x and x.shape)
        inner.update(y.id for y in node.outputs if is_inner)
        places = [(i, x.id) for i, x in enumerate(node.inputs) if x and x.id in private]
        node = changed(node, {i: private[key] for i, key in places if saves or key in inner})
        editor.add(*_with_public_output(editor, node, private, saves) if is_inner else [node])
    return editor.graph()


def _with_public_output(
    editor: Editor, node: Node, private: dict[int, Value], saves: bool
) -> list[Node]:
    """An output of the graph is a copy, if this node or a later one may have saved it."""
    y = node.outputs[0] if node.outputs else None
    if y is None or y.id not in editor.outputs or not y.learns:
        return [node]
    if saves and node.op.activation == LINEAR and not editor.users[y.id]:
        return [node]
    private[y.id] = editor.like(y)
    return [giving(node, private[y.id]), Node(Copy(), (private[y.id],), (y,))]
