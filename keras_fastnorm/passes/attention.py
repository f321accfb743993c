"""Finds attention, as one op of Keras' or written out, and gives it to one kernel.

Written out, it is a product, any scaling, a bias, a mask, a softmax, dropout and a second product.
Keras' attention layers are captured as a user's are, so they come here in one of these two forms.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from keras_fastnorm.compat import attention_api
from keras_fastnorm.graph.types import Graph, Node, Value
from keras_fastnorm.ops.add import Add, Broadcast
from keras_fastnorm.ops.attention import MOST_MASKS, Attention
from keras_fastnorm.ops.call import arguments_of, is_call, option_of
from keras_fastnorm.ops.dropout import Dropout
from keras_fastnorm.ops.reshape import Rearrange, Reshape
from keras_fastnorm.ops.tensors import is_number, known
from keras_fastnorm.passes import masks, products
from keras_fastnorm.passes.editor import Editor, Target, changed, giving
from keras_fastnorm.passes.products import Labelled

_UNUSUAL = "its attention has axes or sizes that our kernel doesn't take"


@dataclass
class _Match:
    """`scores` names the axes: the batch, any for the heads, the queries and the keys."""

    op: Attention = field(default_factory=Attention)
    scores: str = "bhts"
    operands: list[Labelled] = field(default_factory=list)  # q, k, v, y; "_" is the features
    bias: Value | None = None
    mask: Value | None = None
    inverts_mask: bool = False
    state: Value | None = None  # of dropout's generator
    scalings: list[Node] = field(default_factory=list)  # by scalar tensors; they move onto q
    nodes: list[Node] = field(default_factory=list)  # the matched nodes, except the last
    may_broadcast: bool = False


def attention(graph: Graph, target: Target) -> Graph:
    editor = Editor(graph)
    for node in graph.nodes:
        found = _as_one_op(node) if is_call(node, "DotProductAttention") else _written(editor, node)
        if isinstance(found, _Match):
            found = _unsupported(editor, target, found) or found
        if isinstance(found, _Match):
            _fuse(editor, node, found)
        else:
            editor.add(changed(node, reason=found) if found else node)
    return editor.graph()


def _as_one_op(node: Node) -> _Match | str:
    values = *arguments_of(node), node.outputs[0]
    bias, mask, scale = (option_of(node, name) for name in ("bias", "mask", "scale"))
    is_plain = not option_of(node, "flash_attention") and not option_of(
        node, "attn_logits_soft_cap"
    )
    if not is_plain or (bias and mask) or not (scale is None or is_number(scale)):
        return "its attention has options that our kernel lacks"
    if any(len(x.shape) != 4 for x in values) or not isinstance(values[0].shape[-1], int):
        return _UNUSUAL
    op = Attention(
        scale=values[0].shape[-1] ** -0.5 if scale is None else float(scale),
        fill=attention_api.ATTENTION_FILL,
        causal=bool(option_of(node, "is_causal")),
        zeroes_unseen=attention_api.ZEROES_UNSEEN and bias is not None,
    )
    labels = "bth_", "bsh_", "bsh_", "bth_"
    return _Match(op, operands=list(map(Labelled, values, labels)), bias=bias, mask=mask)


def _written(editor: Editor, last: Node) -> _Match | str:
    """Matches written-out attention that ends at `last`. Else returns a reason, or "" for none."""
    found = products.equation(last)
    for weights, v, y in (found, (found[1], found[0], found[2])) if found else ():
        match = _Match(may_broadcast=is_call(last, "Matmul"))
        if first := _from_weights(editor, weights.value, match):
            return _with_labels(match, first, weights, v, y)
    return ""


def _from_weights(editor: Editor, x: Value, match: _Match) -> Node | None:
    """Walks back through dropout and the softmax, and gives the first product."""
    node = editor.maker(x)
    if node and isinstance(node.op, Dropout):
        match.nodes.append(node)
        match.op, match.state = replace(match.op, noise=node.op.noise), node.inputs[1]
        node = editor.maker(node.inputs[0])
    elif node and is_call(node, "Identity"):
        match.nodes.append(node)
        node = editor.maker(node.inputs[1])
    if not node or not is_call(node, "Softmax") or not masks.is_last_axis(node):
        return None
    match.nodes.append(node)
    match.mask, node = option_of(node, "mask"), editor.maker(node.inputs[1])
    if match.mask:
        match.op = replace(match.op, fill=attention_api.SOFTMAX_FILL, zeroes_unseen=True)
    elif node and (masked := masks.of_where(node)):
        match.nodes.append(node)
        scores, match.mask, fill, match.inverts_mask = masked
        match.op, node = replace(match.op, fill=fill), editor.maker(scores)
    if node and (isinstance(node.op, Add) or is_call(node, "Add")):
        match.nodes.append(node)
        terms = list(node.inputs) if isinstance(node.op, Add) else arguments_of(node)
        for scores, bias in (
            (terms, terms[::-1]) if all(isinstance(t, Value) for t in terms) else ()
        ):
            if _from_scores(editor, editor.maker(scores), _Match()):
                match.bias, node = bias, editor.maker(scores)
                break
    return _from_scores(editor, node, match)


def _from_scores(editor: Editor, node: Node | None, match: _Match) -> Node | None:
    """Walks back through any scaling, and returns the product of queries and keys."""
    while node and (scaling := _scaling(editor, node)):
        scores, factor, nodes = scaling
        match.nodes += nodes
        if factor is None:
            match.scalings.append(node)
        else:
            match.op = replace(match.op, scale=match.op.scale * factor)
        node = editor.maker(scores)
    if node is None or not products.equation(node):
        return None
    match.nodes.append(node)
    return node


def _scaling(editor: Editor, node: Node) -> tuple[Value, float | None, list[Node]] | None:
    """Matches a tensor times or over a scalar: (tensor, factor if it is constant, nodes)."""
    if not is_call(node, "Multiply", "Divide", "TrueDivide"):
        return None
    (x, factor), nodes, divides = arguments_of(node), [node], not is_call(node, "Multiply")
    if not divides and not (isinstance(x, Value) and x.shape):
        x, factor = factor, x
    constant = editor.only_maker(factor) if isinstance(factor, Value) else None
    if constant and is_call(constant, "Constant"):
        (factor,), nodes = arguments_of(constant), [node, constant]
    if not isinstance(x, Value) or not x.shape:
        return None
    if is_number(factor) and factor != 0:
        return x, 1 / float(factor) if divides else float(factor), nodes
    return (x, None, nodes) if isinstance(factor, Value) and not factor.shape else None


def _with_labels(match: _Match, first: Node, *last: Labelled) -> _Match | str:
    q, k, scores = products.equation(first) or []
    (weights, v, y), labels = last, scores.labels
    if len(labels) < 3:
        return ""
    q, k = (k, q) if labels[-1] in q.labels else (q, k)
    widths = ["".join(set(x.labels) - set(own.labels)) for x, own in ((q, scores), (v, weights))]
    if list(map(len, widths)) != [1, 1]:
        return _UNUSUAL
    match.scores, match.may_broadcast = labels, match.may_broadcast or is_call(first, "Matmul")
    match.operands = [x.renamed(widths[0], "_") for x in (q, k)]
    match.operands += [x.renamed(weights.labels + widths[1], labels + "_") for x in (v, y)]
    return match


def _unsupported(editor: Editor, target: Target, match: _Match) -> str:
    (q, k, v, y), (batch, *heads, query, key) = match.operands, list(match.scores)
    if not all(editor.is_used_once(node.outputs[0]) for node in match.nodes):
        return "its attention scores are used elsewhere"
    sizes: list[Any] = [q.size(label) for label in heads]
    shared: list[Any] = [k.size(label) for label in heads]
    fits = (
        set(q.labels) == set(y.labels) == {batch, *heads, query, "_"}
        and all(set(x.labels) - set(heads) == {batch, key, "_"} for x in (k, v))
        and shared == [v.size(label) for label in heads]
        and all(isinstance(n, int) and n > 0 for n in (*sizes, *shared, q.size("_"), v.size("_")))
        and len(set(known(tuple(x.size(batch) for x in (q, k, v, y))))) == 1
        and q.size("_") == k.size("_")
        and _shares_heads_in_runs(sizes, shared)
    )
    if not fits:
        return _UNUSUAL
    scores = q.size(batch), *sizes, q.size(query), k.size(key)
    if not all(masks.fits(x, scores, x is match.mask) for x in (match.bias, match.mask) if x):
        return "its attention has a mask or a bias that our kernel doesn't take"
    order = q.size(batch), q.size(query), math.prod(sizes), q.size("_")
    kernel, route = target.select(Node(match.op, (q.value._replace(shape=order),), ()))
    return "" if kernel else route.reason or "no kernel of ours runs its attention here"


def _shares_heads_in_runs(sizes: list[Any], shared: list[Any]) -> bool:
    if len(sizes) == 1:
        return bool(sizes[0] % shared[0] == 0)
    return any(shared == sizes[:n] + [1] * (len(sizes) - n) for n in range(len(sizes) + 1))


def _fuse(editor: Editor, last: Node, match: _Match) -> None:
    (q, k, v, y), (batch, *heads, query, key) = match.operands, list(match.scores)
    rank = len(match.scores)
    factors, is_causal = masks.factors(editor, last, match.mask, rank, match.inverts_mask)
    bias = match.bias and masks.aligned(editor, last, match.bias, rank)
    editor.absorb(last, "attention", *match.nodes)
    scaling = (maker := editor.only_maker(q.value)) and _scaling(editor, maker)
    if scaling and scaling[1] is not None:
        editor.absorb(last, "", *scaling[2])
        q, match.op = (
            q._replace(value=scaling[0]),
            replace(match.op, scale=match.op.scale * scaling[1]),
        )
    for node in match.scalings:
        place = 1 if node.inputs[1].shape else 2
        scaled = editor.like(q.value, learns=node.outputs[0].learns)
        editor.add(giving(changed(node, {place: q.value}), scaled)._replace(call=last.call))
        q = q._replace(value=scaled)
    q, k, v = (_untransposed(editor, last, x) for x in (q, k, v))
    k, v = _unrepeated(editor, last, k, v, "".join(heads))
    inputs = [
        _as_heads(editor, last, x, batch + n, heads) for x, n in ((q, query), (k, key), (v, key))
    ]
    if match.may_broadcast and len({x.shape[0] for x in inputs}) > 1:
        whole = tuple(editor.like(x) for x in inputs)
        editor.add(Node(Broadcast(axes=1), tuple(inputs), whole, last.call))
        inputs = list(whole)
    op = replace(match.op, causal=match.op.causal or is_causal)
    others = bias, match.state, *factors, *[None] * (MOST_MASKS - len(factors))
    found = editor.append(last, op, *inputs, *others)
    order = "".join([batch, query, *heads, "_"])
    found = _reshaped(editor, last, found, tuple(y.size(label) for label in order[2:]))
    if y.labels != order:
        found = editor.append(last, Rearrange(axes=tuple(map(order.index, y.labels))), found)
    editor.rename(found, y.value)


def _untransposed(editor: Editor, last: Node, x: Labelled) -> Labelled:
    source, transposes = products.before_transposes(editor, x)
    editor.absorb(last, "", *transposes)
    return source


def _unrepeated(editor: Editor, last: Node, k: Labelled, v: Labelled, head: str) -> list[Labelled]:
    """k and v before grouped attention's `repeat`, since our kernel shares their heads itself."""
    nodes = [
        node for x in (k, v) if (node := editor.only_maker(x.value)) and is_call(node, "Repeat")
    ]
    counts = {option_of(node, "repeats") for node in nodes}
    axes = [option_of(node, "axis") for node in nodes]
    if len(nodes) < 2 or len(counts) > 1 or not all(isinstance(n, int) for n in (*counts, *axes)):
        return [k, v]
    if not k.labels[axes[0]] == v.labels[axes[1]] == head:
        return [k, v]
    editor.absorb(last, "", *nodes)
    return [x._replace(value=node.inputs[1]) for x, node in zip((k, v), nodes, strict=True)]


def _as_heads(editor: Editor, last: Node, x: Labelled, first: str, heads: list[str]) -> Value:
    """`x` transposed and reshaped to [batch, tokens, heads, width]."""
    order, value = "".join(n for n in (*first, *heads, "_") if n in x.labels), x.value
    if order != x.labels:
        value = editor.append(last, Rearrange(axes=tuple(map(x.labels.index, order))), value)
    return _reshaped(editor, last, value, (math.prod(value.shape[2:-1]), value.shape[-1]))


def _reshaped(editor: Editor, last: Node, x: Value, sizes: tuple[Any, ...]) -> Value:
    return x if x.shape[2:] == sizes else editor.append(last, Reshape(kept=2, sizes=sizes), x)
