"""`to_stock`: rebuilds a model of `FusedBatchNormalization` layers from Keras' own."""

import inspect
from typing import Any

import keras
from keras import layers

from keras_fastnorm.compat import copy_api, graph_api, keras_api
from keras_fastnorm.layers import FusedBatchNormalization
from keras_fastnorm.patching import weight_files


def to_stock(model: keras.Model) -> keras.Model:
    """Gives a new, uncompiled model of stock layers, with copies of the same weights.

    Each `FusedBatchNormalization` becomes a `BatchNormalization` of the same name, followed by an
    `Add` and an `Activation` where it needs them.

    Args:
        model: A built Functional or Sequential model, which may hold others. It is not changed.

    Example:
        >>> to_stock(model).save("model.keras")  # loads without this package
    """
    check_has_a_graph(model, "Build it from stock layers and use `convert` instead.")
    return Copier(model).run()


def check_has_a_graph(model: keras.Model, advice: str) -> None:
    if not isinstance(model, keras.Model):
        raise TypeError(f"Expected a Functional or Sequential model. Received: {model!r}")
    if isinstance(model, keras.Sequential) and not model.built:
        raise ValueError("Expected a built model. Give it an Input, or call it once, first.")
    if graph_api.graph_of(model) is None:
        raise TypeError(
            f"Expected a Functional or Sequential model. Received: {type(model).__name__}, whose "
            f"own `call` can't be rewritten. {advice}"
        )


class Copier:
    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._unfused: list[tuple[keras.Layer, keras.Layer]] = []
        self._copies: dict[int, Any] = {}
        self._names = {layer.name for layer in keras_api.all_layers(model)}

    def run(self) -> keras.Model:
        result = self.copy(self._model)
        for fused, norm in self._unfused:
            # The weights of a fused layer's activation come after its own.
            for old, new in zip(fused.weights, norm.weights, strict=False):
                new.assign(keras.ops.convert_to_numpy(old))
                new.trainable = old.trainable
        copy_api.mark_as_called(result)
        return result

    def copy(self, operation: Any) -> Any:
        """Each layer and variable is copied once, so that what was shared stays shared."""
        if id(operation) not in self._copies:
            self._copies[id(operation)] = self.make(operation)
        return self._copies[id(operation)]

    def make(self, operation: Any) -> Any:
        if isinstance(operation, keras.Variable):
            return copy_api.copy_variable(operation)
        if not isinstance(operation, keras.Layer):
            return operation  # an op has no state
        if type(operation) is FusedBatchNormalization:
            return self._unfuse(operation)
        if graph := graph_api.graph_of(operation):
            return self._copy_model(operation, graph)
        if any(isinstance(x, FusedBatchNormalization) for x in keras_api.all_layers(operation)):
            raise ValueError(
                f"Can't rewrite {operation.name} ({type(operation).__name__}): its own code runs a "
                "FusedBatchNormalization. Build it from stock layers and use `convert` instead."
            )
        return copy_api.copy_layer(operation, self.copy)

    def _copy_model(self, model: keras.Model, graph: keras.Function) -> keras.Model:
        inputs = graph_api.copy_inputs(graph)
        if isinstance(model, keras.Sequential):
            stack = [*keras.tree.flatten(inputs), *self._copies_in_order(model)]
            copy = keras.Sequential(stack, name=model.name)
        else:
            copy = keras.Model(
                inputs, graph_api.call_again(graph, inputs, self.copy), name=model.name
            )
            if any(type(x) is FusedBatchNormalization for x in model.layers):
                weight_files.guard(copy, self._copies_in_order(model))
        keras_api.set_own_trainable(copy, model.trainable)
        copy.dtype_policy = model.dtype_policy
        return copy

    def _copies_in_order(self, model: keras.Model) -> list[keras.Layer]:
        copies = (self.copy(x) for x in model.layers if not isinstance(x, layers.InputLayer))
        return [x for c in copies for x in ([c] if isinstance(c, keras.Layer) else c.sequence)]

    def _unfuse(self, fused: FusedBatchNormalization) -> "_Unfused":
        norm = rebuild(layers.BatchNormalization, fused, activity_regularizer=None)
        self._unfused.append((fused, norm))
        after, activation = [], fused.activation
        if isinstance(activation, keras.Layer):
            after, activation = [self.copy(activation)], keras.activations.linear
        if activation is not keras.activations.linear or fused.activity_regularizer is not None:
            options = self._options(fused, "activation")
            options["activity_regularizer"] = fused.activity_regularizer
            after.append(layers.Activation(activation, **options))
        return _Unfused(norm, layers.Add(**self._options(fused, "add")), after)

    def _options(self, fused: FusedBatchNormalization, suffix: str) -> dict[str, Any]:
        name = f"{fused.name}_{suffix}"
        while name in self._names:
            name += "_"
        self._names.add(name)
        return {"name": name, "dtype": fused.dtype_policy}


class _Unfused:
    """The stock layers that do one fused layer's work."""

    def __init__(self, norm: keras.Layer, add: keras.Layer, after: list[keras.Layer]) -> None:
        self._add, self.sequence = add, [norm, *after]

    def __call__(self, *args: Any, residual: Any = None, **kwargs: Any) -> Any:
        kwargs.pop("residual_mask", None)
        if (mask := kwargs.pop("inputs_mask", None)) is not None:
            kwargs["mask"] = mask
        x = self.sequence[0](*args, **kwargs)
        if residual is not None:
            x = self._add([x, residual])
        for layer in self.sequence[1:]:
            x = layer(x)
        return x


def rebuild(cls: type, layer: keras.Layer, **changes: Any) -> keras.Layer:
    """A new layer of a stock class, from `layer`'s attributes, which need not be serializable."""
    names = [*inspect.signature(cls.__init__).parameters]  # type: ignore[misc]
    names += ["name", "trainable", "autocast", "activity_regularizer"]
    arguments = {name: getattr(layer, name) for name in names if hasattr(layer, name)}
    new = cls(**arguments | {"dtype": layer.dtype_policy} | changes)
    copy_api.copy_arguments(layer, new)
    return new
