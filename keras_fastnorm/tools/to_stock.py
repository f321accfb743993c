"""`to_stock`: rebuilds a model of `FusedBatchNormalization` layers from Keras' own."""

import tempfile
from typing import Any

import keras
from keras import layers

from keras_fastnorm.compat import graph_api, keras_api
from keras_fastnorm.layers import FusedBatchNormalization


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
        self.pairs: list[tuple[keras.Layer, keras.Layer]] = []
        self._copies: dict[int, Any] = {}
        self._names = {layer.name for layer in keras_api.all_layers(model)}

    def run(self) -> keras.Model:
        result = self.copy(self._model)
        for source, target in self.pairs:
            _copy_state(source, target)
        return result

    def copy(self, operation: Any) -> Any:
        """Each layer is copied once, so that what was shared stays shared."""
        if id(operation) not in self._copies:
            self._copies[id(operation)] = self.make(operation)
        return self._copies[id(operation)]

    def make(self, operation: Any) -> Any:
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
        layer = type(operation).from_config(operation.get_config())
        self.pairs.append((operation, layer))
        return layer

    def _copy_model(self, model: keras.Model, graph: keras.Function) -> keras.Model:
        inputs = graph_api.copy_inputs(graph)
        if isinstance(model, keras.Sequential):
            copies = map(self.copy, model.layers)
            flat = [x for c in copies for x in ([c] if isinstance(c, keras.Layer) else c.sequence)]
            copy = keras.Sequential([*keras.tree.flatten(inputs), *flat], name=model.name)
        else:
            copy = keras.Model(inputs, graph_api.replay(graph, inputs, self.copy), name=model.name)
        keras_api.set_own_trainable(copy, model.trainable)
        copy.dtype_policy = model.dtype_policy
        return copy

    def _unfuse(self, fused: FusedBatchNormalization) -> "_Unfused":
        config = {**layers.BatchNormalization.get_config(fused), "activity_regularizer": None}
        norm = layers.BatchNormalization.from_config(config)
        self.pairs.append((fused, norm))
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


def _copy_state(source: keras.Layer, target: keras.Layer) -> None:
    """Goes through the layers' own saving methods, which also cover vocabularies."""
    if not target.built and source.built:
        target.build_from_config(source.get_build_config())
    is_fused = isinstance(source, FusedBatchNormalization)
    sources = [source] if is_fused else keras_api.all_layers(source)
    for old, new in zip(sources, keras_api.all_layers(target), strict=True):
        store: dict[str, Any] = {}
        old.save_own_variables(store)
        new.load_own_variables({key: _snapshot(value) for key, value in store.items()})
        if hasattr(old, "save_assets"):
            with tempfile.TemporaryDirectory() as folder:
                old.save_assets(folder)
                new.load_assets(folder)
        keras_api.set_own_trainable(new, old.trainable)
    for old, new in zip(source.weights, target.weights, strict=False):
        new.trainable = old.trainable


def _snapshot(value: Any) -> Any:
    is_tensor = isinstance(value, keras.Variable) or keras.ops.is_tensor(value)
    return keras.ops.convert_to_numpy(value) if is_tensor else value
