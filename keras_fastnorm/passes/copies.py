"""On PyTorch, copies the tensors that our kernels save, if a user could change them in place.

Our kernels save other tensors for the backward pass than Keras' code does. An in-place change
that is safe with stock Keras must stay safe with ours.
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
    private: dict[int, Value] = {}  # by a value's id, the copy that only our nodes read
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
    """The node, then a copy of its output if that leaves the graph and may have been saved."""
    y = node.outputs[0] if node.outputs else None
    if y is None or y.id not in editor.outputs or not y.learns:
        return [node]
    if saves and node.op.activation == LINEAR and not editor.users[y.id]:
        return [node]
    private[y.id] = editor.like(y)
    return [giving(node, private[y.id]), Node(Copy(), (private[y.id],), (y,))]
