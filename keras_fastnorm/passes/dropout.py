"""Splits a `Dropout` layer's call into a draw and our own op, which other passes can then fuse."""

from keras_fastnorm.graph.types import Graph, Node, Value
from keras_fastnorm.ops.activate import Activate
from keras_fastnorm.ops.batch_norm import BatchNorm
from keras_fastnorm.ops.call import is_call, option_of
from keras_fastnorm.ops.conv import Conv
from keras_fastnorm.ops.dropout import Draw, Dropout, Noise
from keras_fastnorm.ops.reshape import Reshape
from keras_fastnorm.ops.sample_norm import SampleNorm
from keras_fastnorm.passes.editor import Editor, Target, changed


def draws(graph: Graph, target: Target) -> Graph:
    editor = Editor(graph)
    for node in graph.nodes:
        editor.add(*(_split(editor, target, node) if is_call(node, "Dropout") else [node]))
    return editor.graph()


def _split(editor: Editor, target: Target, node: Node) -> list[Node]:
    (call, x), generator = node.inputs, target.context.generator
    if generator is None:
        return [changed(node, reason="the framework draws its mask in a way that we don't follow")]
    has_bits = generator.name == "bits"
    if has_bits and not _is_row_major(editor, x):
        return [changed(node, reason="its mask depends on its input's unknown memory layout")]
    state = editor.like(x, shape=(), dtype="uint8" if has_bits else "int32", learns=False)
    op = Dropout(noise=Noise(generator, option_of(node, "rate")))
    dropout = Node(op, (x, state, None), node.outputs, node.call)
    kernel, route = target.select(dropout)
    if kernel is None:
        return [changed(node, reason=route.reason)]
    return [Node(Draw(generator=generator, shape=x.shape), (call,), (state,), node.call), dropout]


def _is_row_major(editor: Editor, x: Value) -> bool:
    """Whether `x` is sure to be row-major. PyTorch draws a mask in its input's memory order."""
    maker = editor.maker(x)
    if maker and isinstance(maker.op, Activate | Reshape):
        return _is_row_major(editor, maker.inputs[0])
    return is_call(maker, "Softmax") or bool(editor.maker(x, (Conv, BatchNorm, SampleNorm)))
