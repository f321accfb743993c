"""Reads a matrix product or an einsum as an equation, with a letter for each axis."""

import string
from typing import NamedTuple

from keras_fastnorm.graph.types import Node, Value
from keras_fastnorm.ops.call import arguments_of, is_call, option_of
from keras_fastnorm.passes.editor import Editor


class Labelled(NamedTuple):
    value: Value
    labels: str

    def size(self, label: str) -> object:
        """The size of the axis `label`, or 1 if the value has no such axis."""
        return self.value.shape[self.labels.index(label)] if label in self.labels else 1

    def renamed(self, old: str, new: str) -> "Labelled":
        return self._replace(labels=self.labels.translate(str.maketrans(old, new)))


def equation(node: Node | None) -> tuple[Labelled, Labelled, Labelled] | None:
    """The two operands and the result. None unless each of their axes has a letter of its own."""
    if node is None or not is_call(node, "Einsum", "Matmul"):
        return None
    values = *arguments_of(node), node.outputs[0]
    if len(values) != 3 or not all(isinstance(x, Value) for x in values):
        return None
    text = option_of(node, "subscripts") or "...ij,...jk->...ik"
    terms = text.replace(" ", "").replace("->", ",").split(",")
    spare = "".join(letter for letter in string.ascii_letters if letter not in text)
    found = []
    for x, term in zip(values, terms, strict=False):
        count = max(len(x.shape) - len(term) + 3, 0)
        labels = term.replace("...", spare[len(spare) - count :])
        if len(set(labels)) == len(labels) == len(x.shape):
            found.append(Labelled(x, labels))
    return (found[0], found[1], found[2]) if len(found) == 3 else None


def before_transposes(editor: Editor, x: Labelled) -> tuple[Labelled, list[Node]]:
    """`x` before any single-use transposes that produced it, and those transposes."""
    node = editor.only_maker(x.value)
    if node is None or not is_call(node, "Transpose", "Swapaxes"):
        return x, []
    rank = len(x.labels)
    axes = [axis % rank for axis in option_of(node, "axes") or range(rank)[::-1]]
    if is_call(node, "Swapaxes"):
        first, second = (option_of(node, name) % rank for name in ("axis1", "axis2"))
        axes = [{first: second, second: first}.get(axis, axis) for axis in range(rank)]
    labels = "".join(x.labels[axes.index(axis)] for axis in range(rank))
    source, passed = before_transposes(editor, Labelled(node.inputs[1], labels))
    return source, [node, *passed]
