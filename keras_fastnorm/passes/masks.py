"""Brings attention's masks and bias to the four axes of its scores.

A mask that is the conjunction of others is taken apart, so that no tensor has the scores' size.
"""

from typing import Any

from keras_fastnorm.compat import attention_api
from keras_fastnorm.graph.types import Node, Value
from keras_fastnorm.ops.attention import MOST_MASKS, AsMask
from keras_fastnorm.ops.call import arguments_of, is_call, option_of
from keras_fastnorm.ops.reshape import Rearrange
from keras_fastnorm.ops.tensors import is_number
from keras_fastnorm.passes.editor import Editor

Axes = tuple[int | None, ...]  # for each axis of the scores, the tensor's own or None


def is_last_axis(node: Node) -> bool:
    """Whether a call's `axis` option names its input's last axis."""
    axis, last = option_of(node, "axis"), len(node.inputs[1].shape) - 1
    return axis in (-1, last, (-1,), (last,))


def of_where(node: Node) -> tuple[Value, Value, float, bool] | None:
    """Matches a masking `where`: (scores, condition, fill value, whether True means masked)."""
    given = arguments_of(node) if is_call(node, "Where") else []
    if len(given) != 3 or not isinstance(given[0], Value):
        return None
    for inverts, (scores, fill) in ((False, given[1:]), (True, given[:0:-1])):
        if isinstance(scores, Value) and is_number(fill):
            return scores, given[0], float(fill), inverts
    return None


def fits(x: Value, scores: tuple[Any, ...], is_mask: bool) -> bool:
    """Whether a mask or bias broadcasts to the scores, and is constant over grouped head axes."""
    if x.dtype != "bool" and is_mask and not attention_api.ROUNDS_MASKS:
        return False
    sizes = (1,) * (len(scores) - len(x.shape)) + x.shape
    if len(sizes) > len(scores) or (len(sizes) > 4 and set(sizes[1:-2]) != {1}):
        return False
    pairs = zip(sizes, scores, strict=True)
    return all(
        n in (1, m) or not isinstance(m, int) or (isinstance(n, str) and m > 1) for n, m in pairs
    )


def aligned(editor: Editor, host: Node, x: Value, rank: int) -> Value:
    return _rearranged(editor, host, x, _axes(x, rank))


def factors(
    editor: Editor, host: Node, mask: Value | None, rank: int, inverts: bool
) -> tuple[list[Value], bool]:
    """Splits a mask into the terms of its conjunction: (non-causal ones, whether one is causal)."""
    if mask is None:
        return [], False
    if inverts or mask.dtype != "bool":
        mask = editor.append(host, AsMask(inverts=inverts), mask)
    found: list[Value] = []
    waiting, is_causal = [(mask, _axes(mask, rank))], False
    while waiting:
        x, axes = waiting.pop()
        node = editor.only_maker(x)
        has_room = len(found) + len(waiting) + 2 <= MOST_MASKS
        if node and is_call(node, "CausalMask") and axes[2:] == (1, 2):
            is_causal = True
            for measured in node.inputs[1:]:
                editor.users[measured.id].remove(node)
        elif node and is_call(node, "LogicalAnd") and len(node.inputs) == 3 and has_room:
            for part in node.inputs[1:]:
                missing = len(x.shape) - len(part.shape)
                waiting.append((part, _without(axes, range(missing))))
        elif (
            node
            and is_call(node, "ExpandDims")
            and isinstance(axis := option_of(node, "axis"), int)
        ):
            waiting.append((node.inputs[1], _without(axes, [axis % len(x.shape)])))
        else:
            found.append(_rearranged(editor, host, x, axes))
            continue
        editor.absorb(host, "", node)
    return found, is_causal


def _axes(x: Value, rank: int) -> Axes:
    own = [None] * (rank - len(x.shape)) + list(range(len(x.shape)))
    return own[0], own[1] if rank == 4 else None, own[-2], own[-1]


def _without(axes: Axes, gone: Any) -> Axes:
    """`axes` renumbered for a tensor that lacks the axes `gone`."""
    return tuple(None if n is None or n in gone else n - sum(m < n for m in gone) for n in axes)


def _rearranged(editor: Editor, host: Node, x: Value, axes: Axes) -> Value:
    return (
        x
        if axes == (0, 1, 2, 3) and len(x.shape) == 4
        else editor.append(host, Rearrange(axes=axes), x)
    )
