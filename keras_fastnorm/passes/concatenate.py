"""A convolution reads the parts of a concatenation, which is then never made.

It runs on each part with its slice of the kernel, and adds the sum so far as its residual.
"""

import itertools

from keras_fastnorm.graph.types import Graph, Node
from keras_fastnorm.ops.activations import LINEAR
from keras_fastnorm.ops.concatenate import Concatenate, SplitKernel
from keras_fastnorm.ops.conv import Conv
from keras_fastnorm.passes.editor import Editor, Target, changed, giving

_RESIDUAL = 7


def into_convolutions(graph: Graph, target: Target) -> Graph:
    if not target.context.prunes:  # outside a trace, each further launch costs time in Python
        return graph
    editor = Editor(graph)
    for node in graph.nodes:
        join = isinstance(node.op, Conv) and editor.maker(node.inputs[0], Concatenate)
        if join and editor.is_used_once(join.outputs[0]) and _gains(node, join):
            split, *convolutions = _by_parts(editor, node, join)
            if all(target.route(each) == "native" for each in (node, *convolutions)):
                editor.remove(join)
                editor.note(node, join, "concatenation")
                editor.add(split, *convolutions)
                continue
        editor.add(node)
    return editor.graph()


def _gains(conv: Node, join: Node) -> bool:
    """Whether splitting pays: each extra part costs a pass over y, and it saves one over x."""
    x, kernel, _, *epilogue = conv.inputs
    *_, channels, filters = kernel.shape
    whole = conv.op.layout == "plain" and channels == x.shape[-1] and not any(epilogue)
    # Where sizes may differ, only the concatenation itself would notice.
    fits = all(part.shape[:-1] == x.shape[:-1] for part in join.inputs)
    return whole and fits and 0 < (len(join.inputs) - 1) * filters <= channels


def _by_parts(editor: Editor, conv: Node, join: Node) -> list[Node]:
    *parts, last = join.inputs
    kernel, total = conv.inputs[1], None
    split = SplitKernel(ends=tuple(itertools.accumulate(part.shape[-1] for part in parts)))
    slices = tuple(editor.like(kernel, shape=each.shape) for each in split.outputs(kernel.shape))
    nodes = [Node(split, (kernel,), slices, conv.call)]
    for part, own in zip(parts, slices, strict=False):
        partial = changed(conv, {0: part, 1: own, 2: None, _RESIDUAL: total}, activation=LINEAR)
        total = editor.like(conv.outputs[0])
        nodes.append(giving(partial, total))
    return [*nodes, changed(conv, {0: last, 1: slices[-1], _RESIDUAL: total})]
