"""`Predictor`: a model's inference, for serving."""

import collections
import contextlib
import functools
from typing import Any

import keras
import numpy as np

from keras_fastnorm import hardware
from keras_fastnorm.compat import copy_api, graph_api, hub_api, keras_api
from keras_fastnorm.patching.convert import Depth, convert, trusted
from keras_fastnorm.serving.lowering import Lowering
from keras_fastnorm.serving.plan import FrameworkCall, OtherShape, Plan, type_of
from keras_fastnorm.serving.stretch import Stretch
from keras_fastnorm.serving.tape import Tape
from keras_fastnorm.tools.to_stock import Copier

_MOST_PLANS = 64


class Predictor:
    """Answers requests with a copy of a model as it is now, from any number of threads.

    A call takes one batch of what `predict_on_batch` takes, and gives what that gives. The first
    call with each set of shapes makes a plan, and takes longer.

    Args:
        model: A built Functional, Sequential or subclassed model. It is not changed.

    Example:
        >>> predictor = Predictor(keras.applications.ResNet50())
        >>> probabilities = predictor(images)
    """

    def __init__(self, model: keras.Model) -> None:
        if not isinstance(model, keras.Model):
            raise TypeError(f"Expected a Keras 3 model. Received: {model!r}")
        if not model.built:
            raise ValueError("Expected a built model. Give it an Input, or call it once, first.")
        self._model = convert(_Copier(model).copy(model))
        self._shared, self._problem = Lowering(), _why_no_plans(self._model)
        self._plans = collections.OrderedDict[Any, Plan | str]()  # the latest used comes last
        self._last: Plan | str | None = None

    def __call__(self, inputs: Any) -> Any:
        """Raises a `ValueError` if the model can't take the inputs."""
        leaves = [inputs] if type(inputs) is np.ndarray else keras.tree.flatten(inputs)
        try:
            return self._predict(inputs, leaves)
        except MemoryError:
            raise
        except Exception as error:  # each framework raises its own types for the same mistake
            received = keras.tree.map_structure(lambda x: tuple(getattr(x, "shape", ())), inputs)
            raise ValueError(
                f"Expected inputs of shape {_input_shapes(self._model)}. "
                f"Received: {received}. {error}"
            ) from error

    def _predict(self, inputs: Any, leaves: list[Any]) -> Any:
        arrays = [] if self._problem else list(map(_as_numbers, leaves))
        plan: Plan | str | None = self._problem
        if any(x is None for x in arrays):
            plan = "an input is not a dense array of numbers"
        elif not plan:
            paths = () if leaves[0] is inputs else keras.tree.flatten_with_path(inputs)
            key = tuple([path for path, _ in paths]), *[(x.shape, x.dtype) for x in arrays]
            if (plan := self._plans.get(key)) is None:
                return self._first_call(key, inputs, arrays)
            with contextlib.suppress(KeyError):  # another thread has just dropped it
                self._plans.move_to_end(key)
        self._last = plan
        if isinstance(plan, Plan):
            try:
                return plan.run(arrays)
            except OtherShape:
                self._last = "a layer's output shape depends on the values"
        with self._shared.lock:
            return self._model.predict_on_batch(inputs)

    def _first_call(self, key: Any, inputs: Any, arrays: list[np.ndarray]) -> Any:
        with self._shared.lock:
            pack = functools.partial(keras.tree.pack_sequence_as, inputs)
            result, self._last = Tape(self._model, self._shared).take(arrays, pack)
            self._plans[key] = self._last
            while len(self._plans) > _MOST_PLANS:
                self._plans.popitem(last=False)
        return result

    def _note(self) -> str:
        """Describes how the last call ran, for `report`."""
        if not isinstance(self._last, Plan):
            why = self._last or self._problem
            return (
                f"Keras' own `predict_on_batch`, since {why}" if why else "it has not been called"
            )
        names = [step.name for step in self._last.steps if isinstance(step, FrameworkCall)]
        count = sum(isinstance(step, Stretch) for step in self._last.steps)
        listed = f" ({', '.join(list(dict.fromkeys(names))[:8])})" * bool(names)
        return f"{count} native and {len(names)} of the framework's calls{listed}"


class _Copier(Copier):
    """Copies a model without replacing fused layers by stock ones."""

    def make(self, operation: Any) -> Any:
        if isinstance(operation, keras.Layer):
            return copy_api.copy_layer(operation, self.copy)
        return super().make(operation)


def _why_no_plans(model: keras.Model) -> str:
    if hardware.is_on_a_gpu(model):
        return "the model is on a GPU"
    if trusted().depth is not Depth.GRAPHS:
        return trusted().reason
    names = ["predict_step", "make_predict_function"]
    names += [] if hub_api.takes_batches_as_they_are(model) else ["predict_on_batch"]
    own = [name for name in names if not keras_api.is_inherited(model, name)]
    return f"the model has its own `{own[0]}`" if own else ""


def _as_numbers(x: Any) -> Any:
    """`x` as a NumPy array of numbers or booleans, or None if it can't be one."""
    if keras.ops.is_tensor(x):
        x = keras.ops.convert_to_numpy(x) if type_of(x) else None
    array = np.asarray(x)
    return array if array.dtype.kind in "biuf" else None


def _input_shapes(model: keras.Model) -> Any:
    if graph := graph_api.inner_graph(model):
        return keras.tree.map_structure(lambda x: x.shape, graph_api.input_structure(graph))
    return f"like {keras_api.built_shape(model)}"
