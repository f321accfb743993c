"""Which layer feeds which, through all the models nested in one."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras

from keras_fastnorm.compat import graph_api, keras_api
from keras_fastnorm.patching import undo_log


class Call(NamedTuple):
    operation: Any
    inputs: list[Any]
    outputs: list[Any]
    constants: Sequence[Any] = ()


class Dataflow:
    """One run of a model, with a number for each tensor.

    Attributes:
        calls: In order. An input that is neither the model's nor a call's comes from a user's code.
        inputs: For each of the model's inputs, something with its shape and dtype.
        ends: The model's outputs, and all that a user's code takes over.
    """

    def __init__(self, model: keras.Model) -> None:
        self.calls: list[Call] = []
        self.ends: set[int] = set()
        self._numbers = itertools.count()
        run = _run_of(model)
        self.inputs = {next(self._numbers): tensor for tensor in run[0].inputs}
        self.ends.update(self._follow(run, list(self.inputs)))

    def _follow(self, run: tuple[Call, list[Call]], inputs: list[int]) -> list[int]:
        whole, calls = run
        known = dict(zip(map(id, whole.inputs), inputs, strict=False))
        unused: set[int] = set()

        def numbers(tensors: list[Any]) -> list[int]:
            return [known.setdefault(id(tensor), next(self._numbers)) for tensor in tensors]

        for call in calls:
            given, made = numbers(call.inputs), [next(self._numbers) for _ in call.outputs]
            if isinstance(call.operation, keras.Model):
                made = self._follow(_run_of(call.operation), given) or made
            else:
                self.calls.append(call._replace(inputs=given, outputs=made))
            known.update(zip(map(id, call.outputs), made, strict=False))
            unused = (unused - set(given)) | set(made)
        outputs = numbers(whole.outputs)
        self.ends |= unused - set(outputs)
        return outputs


def _run_of(model: keras.Model) -> tuple[Call, list[Call]]:
    """The model's own call, and the calls in it."""
    graph = graph_api.graph_of(model)
    if graph is None:
        return _trial(model)
    calls = []
    for node in graph_api.nodes_of(graph):
        constants = [x for x in graph_api.operands(node) if not isinstance(x, keras.KerasTensor)]
        calls.append(Call(node.operation, node.input_tensors, node.outputs, constants))
    return Call(model, graph.inputs, graph.outputs), calls


def _trial(model: keras.Model) -> tuple[Call, list[Call]]:
    """Watches a subclassed model's layers in a symbolic call. If that fails, nothing is known."""
    calls: list[Call] = []

    def recording(layer: keras.Layer) -> Callable[..., Any]:
        call = layer.call

        def record(*args: Any, **kwargs: Any) -> Any:
            outputs = call(*args, **kwargs)
            calls.append(Call(layer, _tensors([args, kwargs]), _tensors(outputs)))
            return outputs

        return record

    with contextlib.ExitStack() as stack:
        for layer in (model, *keras_api.children(model)):
            stack.enter_context(undo_log.replaced(layer, "call", recording(layer)))
        if not keras_api.trial_call(model):
            return Call(model, [], []), []
    # JAX makes the call twice where a size is unknown.
    first = next(index for index, call in enumerate(calls) if call.operation is model)
    return calls[first], calls[:first]


def _tensors(structure: Any) -> list[Any]:
    return [x for x in keras.tree.flatten(structure) if keras.ops.is_tensor(x)]
