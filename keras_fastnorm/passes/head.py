"""Runs a model's last product in one kernel with its loss, where nothing else reads the logits."""

import math

import keras

from keras_fastnorm.compat import loss_api
from keras_fastnorm.graph.types import Graph, Node, Value
from keras_fastnorm.ops.call import arguments_of, is_call, option_of
from keras_fastnorm.ops.conv import Conv
from keras_fastnorm.ops.head import Head
from keras_fastnorm.passes import products
from keras_fastnorm.passes.editor import Editor, Target, changed

_Product = tuple[Value, Value, Value | None, bool, list[Node]]  # x, kernel, bias, transposed, nodes


def with_loss(graph: Graph, target: Target) -> Graph:
    editor = Editor(graph)
    for node in graph.nodes:
        if not is_call(node, "CrossEntropy"):
            editor.add(node)
        elif reason := _fuse(editor, target, node):
            editor.add(changed(node, reason=reason))
    return editor.graph()


def _fuse(editor: Editor, target: Target, loss: Node) -> str:
    """Fuses the loss with the product before it. Returns why it can't, or "" if it did."""
    (_, logits, labels, factors), nodes = loss.inputs, []
    bounds = -math.inf, math.inf
    if not option_of(loss, "from_logits"):
        softmax = editor.maker(logits)
        is_plain = softmax and is_call(softmax, "Softmax") and not option_of(softmax, "mask")
        if not (softmax and is_plain and option_of(softmax, "axis") in (-1, len(logits.shape) - 1)):
            return "the model's output is not a plain softmax"
        logits, nodes, epsilon = softmax.inputs[1], [softmax], keras.config.epsilon()
        if not loss_api.RECOVERS_LOGITS:
            bounds = -math.log1p(-epsilon), -math.log(epsilon)
    found = _product(editor, logits)
    if found is None:
        return "the logits don't come straight from a dense layer or a matrix product"
    x, kernel, bias, transposed, passed = found
    nodes += passed
    if not all(editor.is_used_once(node.outputs[0]) for node in nodes):
        return "the logits are used elsewhere"
    learns = [bool(each and each.learns) for each in (x, kernel, bias)]
    guesses = learns[0], any(learns[1:]), any(learns[1:]) and bias is not None
    op = Head(
        transposed=transposed,
        bounds=bounds,
        skips_other_labels=loss_api.SKIPS_OTHER_LABELS,
        guesses=guesses,
    )
    inputs = x, kernel, bias, labels, factors
    found_kernel, route = target.select(Node(op, inputs, ()))
    if found_kernel is None or {kernel.dtype, (bias or kernel).dtype} != {"float32"}:
        return route.reason or "its weights are not float32"
    host = passed[0]
    editor.absorb(host, "loss", *nodes)
    editor.note(host, loss, "")
    editor.rename(editor.append(host, op, *inputs), loss.outputs[0])
    return ""


def _product(editor: Editor, logits: Value) -> _Product | None:
    node = editor.maker(logits)
    if node and isinstance(node.op, Conv):
        is_plain = node.op == Conv(layout="matrix") and node.op.is_bare(node.inputs)
        x, kernel, bias = node.inputs[:3]
        return (x, kernel, bias, False, [node]) if is_plain else None
    if node and is_call(node, "Add"):
        product, bias = arguments_of(node)
        found = _product(editor, product) if isinstance(product, Value) else None
        if not found or found[2] or getattr(bias, "shape", None) != logits.shape[-1:]:
            return None
        return found[0], found[1], bias, found[3], [*found[4], node]
    x, kernel, y = products.equation(node) or (None, None, None)
    if not (node and x and kernel and y) or len(x.labels) < 2 or x.labels[:-1] != y.labels[:-1]:
        return None
    kernel, transposes = products.before_transposes(editor, kernel)
    plain = x.labels[-1] + y.labels[-1]
    if kernel.labels not in (plain, plain[::-1]) or not isinstance(x.value.shape[-1], int):
        return None
    return x.value, kernel.value, None, kernel.labels != plain, [node, *transposes]
