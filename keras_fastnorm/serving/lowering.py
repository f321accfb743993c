"""Lowers a program to a plan's steps: runs of native launches, and calls of the framework."""

import functools
import itertools
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_fastnorm.graph import program
from keras_fastnorm.graph.choices import name_of
from keras_fastnorm.graph.program import Program
from keras_fastnorm.graph.types import OBJECT, Node
from keras_fastnorm.ops import launches
from keras_fastnorm.ops.batch_norm import BatchNorm
from keras_fastnorm.ops.call import Call, is_call
from keras_fastnorm.ops.concatenate import Concatenate
from keras_fastnorm.ops.dropout import Draw, Dropout
from keras_fastnorm.ops.moving_average import MovingAverage
from keras_fastnorm.ops.reshape import Rearrange, Reshape
from keras_fastnorm.serving import light_calls
from keras_fastnorm.serving.plan import FrameworkCall, Operand, Slot, as_array
from keras_fastnorm.serving.stretch import Memory, Planned, Stretch


class Lowering:
    """One predictor's lowering state. Its values are slots, constant arrays or callables."""

    def __init__(self) -> None:
        self.lock, self.memory = threading.RLock(), Memory()
        self._of_weights = weakref.WeakValueDictionary[Any, np.ndarray]()

    def steps(self, found: Program, values: dict[int, Any], indices: Iterator[int]) -> list[Any]:
        """Lowers a program. `values` maps ids to its inputs, and gains its other values."""
        work: list[Any] = []
        # No kernel takes a concatenation, so the program has Keras' own call in its place.
        joins = {n.call: n for n in found.recorded if isinstance(n.op, Concatenate)}
        for step in found.steps:
            node, inputs = step.node, [x and values[x.id] for x in step.node.inputs]
            run = functools.partial(program.run_node, node, step.forward)
            if _is_view(node):
                outputs = [_view(inputs[isinstance(node.op, Call)], node.outputs[0].shape)]
            elif _is_pure(node) and Slot not in map(type, inputs):
                outputs = self._constants(node, inputs)
            else:
                outputs = [Slot(next(indices), y.shape, y.dtype) for y in node.outputs]
                if step.route.name == "native" and _is_one_launch(node):
                    work.append(Planned(launches.forward(node.op, inputs, prunes=True), outputs))
                else:
                    name = getattr(node.op, "function", "") or _name(inputs[0], node)
                    given = [Operand(x) if type(x) is Slot else _tensor(x) for x in inputs]
                    call = FrameworkCall(run, name, given, _as_a_list, outputs, self.lock)
                    work.append(light_calls.of_node(joins.get(node.call, node), call))
            values.update(zip([y.id for y in node.outputs], outputs, strict=True))
        results = [values[y.id] for y in found.graph.outputs]
        return self._grouped(work, {y.index for y in results if type(y) is Slot})

    def _grouped(self, work: list[Any], wanted: set[int]) -> list[Any]:
        """Groups launches into `Stretch`es. Drops unread ones, such as a recomputed norm."""
        steps = []
        for kind, group in itertools.groupby(reversed(work), type):
            after, kept = set(wanted), []
            for each in group:
                if kind is not Planned or any(y.index in wanted for y in each.outputs):
                    wanted |= {x.index for x in each.inputs}
                    kept.append(each)
            if kind is Planned and kept:
                kept = [Stretch(kept[::-1], after, self.memory)]
            steps += kept
        return steps[::-1]

    def _constants(self, node: Node, inputs: list[Any]) -> list[Any]:
        """Constant-folds a node. Results made from weights alone are shared by all plans."""
        is_shared = not isinstance(node.op, Call) and all(x.is_weight for x in node.inputs if x)
        sources = (
            [x if x is None else (x.ctypes.data, x.shape) for x in inputs] if is_shared else []
        )
        keys = [(node.op, n, *sources) for n in range(len(node.outputs))] if is_shared else []
        found: list[Any] = list(map(self._of_weights.get, keys))
        if not found or any(y is None for y in found):
            own = launches.split(node.op, list(map(_tensor, inputs)))[0]
            found = list(map(as_array, node.op.reference(*own)))
            for key, y in zip(keys, found, strict=False):
                self._of_weights[key] = y
                # It holds the inputs while y lives, so that no other array gets their addresses.
                weakref.finalize(y, lambda held: None, inputs)
        return found


def lowers(found: Program) -> bool:
    """Whether all its sizes are known, and it changes no variable."""
    nodes = found.graph.nodes
    sizes = [n for node in nodes for y in node.outputs if y.dtype != OBJECT for n in y.shape]
    changes = any(isinstance(node.op, MovingAverage | Draw) for node in nodes)
    return not changes and all(isinstance(n, int) for n in sizes)


def _tensor(value: Any) -> Any:
    return keras.ops.convert_to_tensor(value.copy()) if type(value) is np.ndarray else value


def _as_a_list(tensors: list[Any]) -> Any:
    return [tensors], {}


def _name(function: Any, node: Node) -> str:
    """The name of the layer or the function that a `Call` runs."""
    callee = function.args[0] if isinstance(function, functools.partial) else function
    return name_of(callee) or node.op.name


def _view(x: Any, shape: tuple[int, ...]) -> Any:
    return x._replace(shape=shape) if type(x) is Slot else x.reshape(shape)


def _is_view(node: Node) -> bool:
    if isinstance(node.op, Rearrange):
        order = [axis for axis in node.op.axes if axis is not None]
        return order == sorted(order)
    functions = "Identity", "View", "Reshape", "ExpandDims", "Squeeze"
    return isinstance(node.op, Reshape) or is_call(node, *functions)


def _is_pure(node: Node) -> bool:
    return not isinstance(node.op, Call) or node.op.function not in ("", "Dropout")


def _is_one_launch(node: Node) -> bool:
    takes_statistics = isinstance(node.op, BatchNorm) and node.inputs[1] is None
    return not takes_statistics and not isinstance(node.op, Dropout)
