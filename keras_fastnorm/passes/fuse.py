"""Moves padding, adds and activations into the kernel of the op beside them.

A value is fused away only if it has one use, so nothing is computed twice, and whatever is used
elsewhere keeps its value and its gradient.
"""

from keras_fastnorm.graph.types import Graph, Node, Value
from keras_fastnorm.ops.activate import Activate
from keras_fastnorm.ops.activations import LINEAR
from keras_fastnorm.ops.add import Add, Broadcast
from keras_fastnorm.ops.batch_norm import BatchNorm
from keras_fastnorm.ops.call import Call
from keras_fastnorm.ops.conv import Conv
from keras_fastnorm.ops.dropout import Dropout
from keras_fastnorm.ops.pad import Pad
from keras_fastnorm.ops.pool import Pool
from keras_fastnorm.ops.sample_norm import SampleNorm
from keras_fastnorm.passes.editor import Editor, Target, changed, giving

RESIDUAL = {BatchNorm: 5, SampleNorm: 3}  # the residual's position among the op's inputs
_ADDEND = 4
_ADDED = {Dropout: 2, Conv: 7}


def padding(graph: Graph, target: Target) -> Graph:
    editor = Editor(graph)
    for node in graph.nodes:
        pad = isinstance(node.op, Conv | Pool) and editor.maker(node.inputs[0], Pad)
        reads_zeros = getattr(node.op, "layout", "") not in ("transposed", "matrix")
        if pad and reads_zeros and editor.is_used_once(pad.outputs[0]):
            pairs = zip(node.op.axes, pad.op.zeros, strict=True)
            axes = tuple(a._replace(before=a.before + n, after=a.after + m) for a, (n, m) in pairs)
            fused = changed(node, {0: pad.inputs[0]}, axes=axes)
            if target.supports(fused, node):
                editor.remove(pad)
                editor.note(node, pad, "padding")
                node = fused
        editor.add(node)
    return editor.graph()


def epilogues(graph: Graph, target: Target) -> Graph:
    """Fuses an add and an activation into the norm before them, and an activation into a conv."""
    editor = Editor(graph)
    for node in graph.nodes:
        if isinstance(node.op, Add):
            # If both operands come from norms, the add is fused into the second.
            if any(_add_after(editor, target, node, place) for place in (1, 0)):
                continue
        elif isinstance(node.op, Activate):
            if _activation_after(editor, target, node):
                continue
        elif isinstance(node.op, Call) and node.op.unfused:
            for host in filter(None, (editor.maker(x, tuple(RESIDUAL)) for x in node.inputs)):
                editor.note(host, node, node.op.unfused, fused=False)
        editor.add(node)
    return editor.graph()


def adds_before_norms(graph: Graph, target: Target) -> Graph:
    """Fuses an add into the layer, group or RMS norm after it. The sum may have later uses."""
    editor = Editor(graph)
    for node in graph.nodes:
        add = isinstance(node.op, SampleNorm) and editor.maker(node.inputs[0], Add)
        if add and _is_first_to_read(editor, node, add.outputs[0]):
            before, (x, addend) = _of_one_shape(editor, add, *add.inputs)
            fused = changed(node, {0: x, _ADDEND: addend}, adds_first=True, accumulates=True)
            fused = giving(fused, node.outputs[0], add.outputs[0])
            if target.supports(fused, node):
                editor.remove(add)
                editor.add(*before)
                editor.note(node, add, "add before")
                node = fused
        editor.add(node)
    return editor.graph()


def adds_after(kind: type, graph: Graph, target: Target) -> Graph:
    """Fuses an add into the dropout or dense layer before it; for serving, into any conv."""
    editor, place = Editor(graph), _ADDED[kind]
    for node in graph.nodes:
        for x, other in (node.inputs, node.inputs[::-1]) if isinstance(node.op, Add) else ():
            host = editor.maker(x, kind)
            is_open = host and host.op.activation == LINEAR and host.inputs[place] is None
            is_dense = host and getattr(host.op, "layout", "matrix") == "matrix"
            takes = is_dense or target.context.frozen
            fits = node.op.strict or x.shape == other.shape
            if host and is_open and takes and fits and editor.is_used_once(x):
                label = "add" if node.call != host.call else "LoRA"
                if _replace(editor, target, host, node, label, changed(host, {place: other})):
                    break
        else:
            editor.add(node)
    return editor.graph()


def _is_first_to_read(editor: Editor, node: Node, total: Value) -> bool:
    """Whether the norm reads the sum first and only once, and the sum is no graph output.

    A user could ask for an output's gradient, which would lack the norm's share.
    """
    first, *later = editor.users[total.id]
    return first is node and node not in later and total.id not in editor.outputs


def _open_host(editor: Editor, node: Node, x: Value, kinds: tuple[type, ...]) -> Node | None:
    """The node that makes x, if its epilogue could take `node`."""
    host = editor.maker(x, kinds)
    if host is None or host.op.activation != LINEAR:
        return None
    if not editor.is_used_once(x):
        editor.note(host, node, "has an input that is used elsewhere", fused=False)
        return None
    return host


def _add_after(editor: Editor, target: Target, add: Node, place: int) -> bool:
    host = _open_host(editor, add, add.inputs[place], tuple(RESIDUAL))
    if host is None:
        return False
    if host.inputs[RESIDUAL[type(host.op)]] is not None:
        editor.note(host, add, "is a second add", fused=False)
        return False
    # Repeating x changes neither its statistics nor their gradient.
    before, (x, residual) = _of_one_shape(editor, add, host.inputs[0], add.inputs[1 - place])
    fused = changed(host, {0: x, RESIDUAL[type(host.op)]: residual})
    if before and target.context.observed:  # an export must not gain ops over stock's
        editor.note(host, add, "may broadcast", fused=False)
        return False
    return _replace(editor, target, host, add, "add", *before, fused)


def _activation_after(editor: Editor, target: Target, node: Node) -> bool:
    host, activation = (
        _open_host(editor, node, node.inputs[0], (*RESIDUAL, Conv)),
        node.op.activation,
    )
    if host is None:
        return False
    label = "" if activation == LINEAR else str(activation)
    if isinstance(host.op, Conv) and node.outputs[0].learns and not activation.output_gives_slope:
        # Backward needs the pre-activation. Keep that, and let the next op recompute the output.
        if target.route(host) != "native":
            return False
        editor.add(changed(node, after_convolution=True))
        editor.note(host, node, label)
        return True
    return _replace(editor, target, host, node, label, changed(host, activation=activation))


def _replace(
    editor: Editor, target: Target, host: Node, guest: Node, label: str, *nodes: Node
) -> bool:
    """Replaces `host` and `guest` by `nodes`, if a kernel supports the last, the fused node."""
    fused = giving(nodes[-1], guest.outputs[0])
    if not target.supports(fused, host):
        return False
    editor.remove(host)
    editor.add(*nodes[:-1], fused)
    editor.note(host, guest, label)
    return True


def _of_one_shape(
    editor: Editor, add: Node, x: Value, other: Value
) -> tuple[list[Node], tuple[Value, ...]]:
    """Any `Broadcast` node needed, and the operands after it. Unknown sizes may yet differ."""
    if add.op.strict or x.shape == other.shape:
        return [], (x, other)
    both = tuple(editor.like(each, shape=add.outputs[0].shape) for each in (x, other))
    return [Node(Broadcast(), (x, other), both, add.call)], both
