"""Finds RMS norms and gated units that are written from Keras' ops."""

from typing import Any

from keras_fastnorm.graph.types import Graph, Node, Value
from keras_fastnorm.ops.activate import Activate
from keras_fastnorm.ops.call import arguments_of, is_call, option_of
from keras_fastnorm.ops.fill import Fill
from keras_fastnorm.ops.gate import Gate
from keras_fastnorm.ops.sample_norm import SampleNorm
from keras_fastnorm.ops.tensors import is_number
from keras_fastnorm.passes import masks
from keras_fastnorm.passes.editor import Editor, Target, changed

_DIVIDE = ("Divide", "TrueDivide")


def gated_units(graph: Graph, target: Target) -> Graph:
    """Fuses `activation(a) * b`, as in SwiGLU. The next dense layer can then recompute it."""
    editor = Editor(graph)
    for node in graph.nodes:
        for x, gate in _both_ways(node, "Multiply"):
            fits = isinstance(gate, Value) and gate.shape == x.shape and _has_channels(x)
            gated = Node(Gate(), (x, gate), node.outputs, node.call)
            if fits and editor.maker(x, Activate) and target.route(gated) == "native":
                editor.note(gated, gated, "gate")
                node = gated
                break
        editor.add(node)
    return editor.graph()


def rms_norms(graph: Graph, target: Target) -> Graph:
    """Fuses `x * rsqrt(mean(x ** 2) + epsilon) * gamma`, also with `/ sqrt(...)` or no gamma."""
    editor, made = Editor(graph), set()
    for node in graph.nodes:
        if found := _normalizing(editor, node):
            x, epsilon, nodes = found
            norm = SampleNorm(groups=0, centered=False, epsilon=epsilon)
            if target.select(
                Node(norm, (x, *[x._replace(shape=x.shape[-1:])] * 2, None, None), node.outputs)
            )[0]:
                editor.absorb(node, "RMS norm", *nodes)
                weights = [
                    editor.append(node, Fill(shape=x.shape[-1:], value=n)) for n in (1.0, 0.0)
                ]
                editor.rename(editor.append(node, norm, x, *weights, None, None), node.outputs[0])
                made.add(node.outputs[0].id)
                continue
        if not any(
            _takes_gamma(editor, node, y, gamma)
            for y, gamma in _both_ways(node, "Multiply")
            if y.id in made
        ):
            editor.add(node)
    return editor.graph()


def _takes_gamma(editor: Editor, node: Node, y: Value, gamma: Any) -> bool:
    norm = editor.only_maker(y)
    if (
        not norm
        or not isinstance(gamma, Value)
        or (gamma.shape, gamma.dtype) != (y.shape[-1:], "float32")
    ):
        return False
    ones = editor.maker(norm.inputs[1])
    assert ones
    editor.remove(ones)
    editor.remove(norm)
    editor.note(norm, node, "")
    editor.add(changed(norm, {1: gamma})._replace(outputs=(node.outputs[0], norm.outputs[1])))
    return True


def _normalizing(editor: Editor, node: Node) -> tuple[Value, float, list[Node]] | None:
    """Matches an RMS norm without gamma that ends at `node`: (x, epsilon, its other nodes)."""
    forms: list[Any] = [
        (*pair, path)
        for pair in _both_ways(node, "Multiply")
        for path in (["Rsqrt"], ["Reciprocal", "Sqrt"])
    ]
    forms += [(*arguments_of(node), ["Sqrt"])] if is_call(node, *_DIVIDE) else []
    for x, value, path in forms:
        nodes, epsilon = [], None
        for function in (*path, "Add", "Mean"):
            maker = editor.only_maker(value) if isinstance(value, Value) else None
            if not maker or not is_call(maker, function) or len(maker.inputs) != 2:
                break
            nodes.append(maker)
            value = maker.inputs[1]
            epsilon = next(filter(is_number, arguments_of(maker)), epsilon)
        else:
            square, mean = editor.only_maker(value), nodes[-1]
            is_mean = masks.is_last_axis(mean) and option_of(mean, "keepdims")
            if (
                square
                and is_mean
                and epsilon is not None
                and _squares(square, x)
                and _has_channels(x)
            ):
                return x, float(epsilon), [*nodes, square]
    return None


def _squares(node: Node, x: Any) -> bool:
    forms = {"Square": [x], "Power": [x, 2], "Multiply": [x, x]}
    return is_call(node, *forms) and arguments_of(node) == forms[node.op.function]


def _both_ways(node: Node, function: str) -> list[tuple[Value, Any]]:
    """The operands of a binary `function` call, in each order that puts a tensor first."""
    given = arguments_of(node) if is_call(node, function) else []
    pairs = (given, given[::-1]) if len(given) == 2 else ()
    return [(x, other) for x, other in pairs if isinstance(x, Value)]


def _has_channels(x: Value) -> bool:
    return len(x.shape) > 1 and isinstance(x.shape[-1], int) and x.shape[-1] > 0
