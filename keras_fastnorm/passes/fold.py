"""Runs a frozen batch norm, with its epilogue, inside the convolution before it.

That is done where no gradient is expected. If one is taken after all, the convolution runs again.
"""

from keras_fastnorm.graph.types import Graph
from keras_fastnorm.ops.activations import LINEAR
from keras_fastnorm.ops.batch_norm import BatchNorm
from keras_fastnorm.ops.conv import Conv
from keras_fastnorm.passes.editor import Editor, Target, changed, giving

FOLDED = "convolution"  # what the norm is reported to be fused with


def frozen_norms(graph: Graph, target: Target) -> Graph:
    editor = Editor(graph)
    for node in graph.nodes:
        op = node.op
        frozen = isinstance(op, BatchNorm) and not op.training and not node.outputs[0].learns
        conv = frozen and editor.maker(node.inputs[0], Conv)
        is_open = conv and conv.op.activation == LINEAR and conv.op.is_bare(conv.inputs)
        if conv and is_open and editor.is_used_once(x := conv.outputs[0]):
            inputs = dict(enumerate(node.inputs[1:], 3))
            fused = changed(conv, inputs, epsilon=op.epsilon, activation=op.activation)
            if op.axis == len(x.shape) - 1 and target.supports(fused, conv):
                editor.remove(conv)
                editor.note(node, conv, FOLDED)
                node = giving(fused, node.outputs[0])
        editor.add(node)
    return editor.graph()
