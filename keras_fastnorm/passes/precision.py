"""Half precision, as casts around the nodes that run in it. A graph's outputs keep their dtypes.

Convolutions and dense layers run in half precision, and the norms, activations and pools after
them follow. The first layer with weights after an input stays as it is, and so does the last
product before an output: bfloat16 turns 1001 into 1000, and float16 turns 1e5 into infinity.

Where our matrix product has a bfloat16 tile (microkernel), it rounds its own operands. Then no
casts are needed, so all tensors stay in float32, and all other kernels of ours still run.
"""

from typing import NamedTuple

from keras_fastnorm.graph.types import OBJECT, Graph, Node, Value
from keras_fastnorm.ops.batch_norm import BatchNorm
from keras_fastnorm.ops.call import Call
from keras_fastnorm.ops.cast import Cast
from keras_fastnorm.ops.conv import Conv, is_depthwise
from keras_fastnorm.ops.sample_norm import SampleNorm
from keras_fastnorm.passes.editor import Editor, Target, changed

_FLOATS = ("float32", "float16", "bfloat16")


class Precision(NamedTuple):
    dtype: str
    scale: int | None  # the id of the loss scale, if gradients are to be scaled
    raw: tuple[int, ...]  # the inputs that may not have been through a layer with weights
    is_last: bool  # whether the graph's outputs may be the model's
    pinned: tuple[int, ...]  # the calls of layers that a user gave a dtype
    tile: str = ""  # the name of our matrix product's tile for this dtype, if there is one


def raw_values(graph: Graph, inputs: tuple[int, ...]) -> set[int]:
    raw = set(inputs)
    for node in graph.nodes:
        has_weights = isinstance(node.op, Conv | BatchNorm | SampleNorm)
        if not has_weights and any(x and x.id in raw for x in node.inputs):
            raw.update(y.id for y in node.outputs)
    return raw


def casts(graph: Graph, precision: Precision, target: Target) -> Graph:
    editor, dtype = Editor(graph), precision.dtype
    widens = dtype == "float32"
    raw = set() if widens else raw_values(graph, precision.raw)
    last = _from_the_last_products(graph) if precision.is_last and not widens else set()
    scale = None if precision.scale is None else Value(precision.scale, (), "float32")
    inside: dict[int, Value] = {}  # by a value's id, its counterpart in the new precision
    missing: set[int] = set()  # the values that have not been cast back yet

    def enter(x: Value, keeps_dtype: bool) -> Value:
        if keeps_dtype and not (scale and x.learns):
            return x
        if x.id not in inside:
            inside[x.id] = editor.like(x, dtype=x.dtype if keeps_dtype else dtype)
            editor.add(Node(Cast(dtype=inside[x.id].dtype), (x, scale), (inside[x.id],)))
        return inside[x.id]

    def leave(x: Value) -> None:
        if x.id in missing:
            missing.remove(x.id)
            editor.add(Node(Cast(dtype=x.dtype, enters=False), (inside[x.id], scale), (x,)))

    made: set[int] = set()
    for node in graph.nodes:
        tensors = {i: x for i, x in enumerate(node.inputs) if x and x.dtype != OBJECT}
        follows = node.op.follows_dtype and any(x.id in made for x in tensors.values())
        y = node.outputs[0] if node.outputs else None
        stays = (
            y is None
            or not (follows or isinstance(node.op, Conv))
            or y.dtype not in set(_FLOATS) - {dtype}
            or y.id in last
            or node.call in precision.pinned
            or any(x.id in raw for x in tensors.values())
        )
        has_tile = precision.tile and isinstance(node.op, Conv) and target.route(node) == "native"
        if stays or has_tile:
            for x in tensors.values():
                leave(x)
            is_product = not stays and not is_depthwise(node)
            editor.add(changed(node, tile=precision.tile) if is_product else node)
            continue
        # These kernels take their weights in float32.
        keeps = isinstance(node.op, Conv | BatchNorm | SampleNorm)
        node = changed(node, {i: enter(x, keeps and i > 0) for i, x in tensors.items()})
        count = len(node.outputs) if isinstance(node.op, Call) else 1
        for y in node.outputs[:count]:
            inside[y.id] = editor.like(y, dtype=dtype)
            made.add(y.id)
            missing.add(y.id)
        outputs = *(inside[y.id] for y in node.outputs[:count]), *node.outputs[count:]
        editor.add(node._replace(outputs=outputs))
    for y in graph.outputs:
        leave(y)
    return editor.graph()


def _from_the_last_products(graph: Graph) -> set[int]:
    """The values from which an output is reached without passing a convolution."""
    found = {y.id for y in graph.outputs}
    for node in reversed(graph.nodes):
        if not isinstance(node.op, Conv) and any(y.id in found for y in node.outputs):
            found.update(x.id for x in node.inputs if x)
    return found
