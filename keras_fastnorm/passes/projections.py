"""Makes self-attention's queries, keys and values in one product, which the kernel reads whole."""

import math

from keras_fastnorm.graph.types import Graph, Node
from keras_fastnorm.ops.attention import Attention
from keras_fastnorm.ops.concatenate import Concatenate
from keras_fastnorm.ops.conv import NO_EPILOGUE, Conv
from keras_fastnorm.ops.reshape import Reshape
from keras_fastnorm.ops.tensors import usual
from keras_fastnorm.passes.editor import Editor, Target, changed

_DENSE = Conv(layout="matrix")
# The three weights are concatenated in each call. That pays from this many input rows per column.
_LEAST_ROWS = 4


def as_one_product(graph: Graph, target: Target) -> Graph:
    editor = Editor(graph)
    for node in graph.nodes:
        found = _projections(editor, node) if isinstance(node.op, Attention) else None
        if found and all(target.route(dense) == "native" for dense in found[1]):
            reshapes, (first, *others) = found
            for old in (*reshapes, first):
                editor.remove(old)
            editor.absorb(first, "keys and values", *others)
            kernel, bias = (
                first.inputs[place]
                and editor.append(first, Concatenate(), *(n.inputs[place] for n in found[1]))
                for place in (1, 2)
            )
            joined = editor.append(first, _DENSE, first.inputs[0], kernel, bias, *NO_EPILOGUE)
            q, _, v = node.inputs[:3]
            split = q.shape[2], v.shape[2], q.shape[3], v.shape[3]
            node = changed(node, {0: joined, 1: None, 2: None}, split=split)
        editor.add(node)
    return editor.graph()


def _projections(editor: Editor, attention: Node) -> tuple[list[Node], list[Node]] | None:
    """The three reshapes, and the dense layers before them."""
    reshapes = [
        n for x in attention.inputs[:3] if (n := editor.only_maker(x)) and isinstance(n.op, Reshape)
    ]
    dense = [
        n for reshape in reshapes if (n := editor.only_maker(reshape.inputs[0])) and n.op == _DENSE
    ]
    if len(dense) < 3 or len({(n.inputs[0], n.inputs[2] is None, n.inputs[3:]) for n in dense}) > 1:
        return None
    *rows, width = usual(dense[0].inputs[0].shape)
    return (reshapes, dense) if len(rows) == 2 and math.prod(rows) >= _LEAST_ROWS * width else None
