"""Copies a layer's attributes, by private names of Keras that were checked on 3.12 to 3.16.

A layer's config won't do: it can't hold a lambda or an unregistered object, and a user's class
may have no config, or one that leaves arguments out.
"""

import copy
import functools
import types
from collections.abc import Callable
from typing import Any

import keras
from keras.src.models import functional

from keras_fastnorm.compat import graph_api, keras_api

# Attributes of `Layer` that a subclass may have set, besides those that start as None or a bool.
_SETTINGS = {"_auto_config", "_call_context_args", "_call_has_context_arg"}
# Prefixes of TensorFlow's tracking attributes. Plain "_self_" would match `_self_attention`.
_TENSORFLOWS = tuple(
    f"_self_{name}"
    for name in (
        "setattr_tracking",
        "tracked_",
        "unconditional_",
        "name_based_",
        "saveable_",
        "update_uid",
    )
)


def mark_as_called(model: keras.Model) -> None:
    """The ONNX exporter refuses a model that was never called, though its inputs are known."""
    model._called = True


def copy_arguments(old: keras.Layer, new: keras.Layer) -> None:
    """Copies the recorded constructor arguments, which tell whether the user chose the dtype."""
    new._auto_config = old._auto_config


def copy_variable(old: keras.Variable) -> keras.Variable:
    new = keras.Variable(
        keras.ops.convert_to_numpy(old).copy(),
        dtype=old.dtype,
        trainable=old.trainable,
        autocast=old._autocast,
        aggregation=old.aggregation,
        name=old.name,
    )
    for name in ("_path", "_regularizer", "_constraint", "_overwrite_with_gradient"):
        setattr(new, name, getattr(old, name))
    return new


def copy_layer(old: keras.Layer, copy_part: Callable[[Any], Any]) -> keras.Layer:
    """A layer like `old`, with `copy_part` of each of its variables and sublayers.

    Functions, regularizers and other objects that Keras does not track are shared.
    """
    new = _blank(old, copy_part)
    new._dtype_policy = old.dtype_policy
    inner = [x for x in keras_api.all_layers(old)[1:] if not isinstance(x, keras.layers.InputLayer)]
    copies = {id(old): new, **{id(x): copy_part(x) for x in (*inner, *old.variables)}}
    if keras.backend.backend() == "torch":
        copies |= {id(x.value): copy_part(x).value for x in old.variables}
    for generator in old._seed_generators:
        copies[id(generator)] = copy.copy(generator)
        copies[id(generator)].state = copy_part(generator.state)
    # The order of these lists is the order of the weights, in files too.
    for store, (_, items) in old._tracker.config.items():
        for item in (copies[id(x)] for x in items if id(x) in copies):
            if not new._tracker.is_in_store(store, item):
                new._tracker.add_to_store(store, item)
    for name, value in _attributes(old, new).items():
        if isinstance(value, keras.Layer | keras.Variable) and id(value) not in copies:
            vars(new)[name] = value  # it was kept from Keras' tracking
        else:
            setattr(new, name, _with_copies(value, copies))
    if old.built:
        new._post_build()
    if old._tracker.locked:
        new._lock_state()
    return new


def _blank(old: keras.Layer, copy_part: Callable[[Any], Any]) -> keras.Layer:
    """An object of the same class, on which only Keras' constructor has run."""
    new = keras.Layer.__new__(type(old))
    if isinstance(old, keras.Sequential):
        first = graph_api.copy_inputs(old._functional) if old._functional else []
        layers = [*keras.tree.flatten(first), *map(copy_part, old.layers)]
        keras.Sequential.__init__(new, layers, name=old.name)
    elif isinstance(old, functional.Functional):
        inputs = graph_api.copy_inputs(old)
        outputs = graph_api.call_again(old, inputs, copy_part)
        functional.Functional.__init__(new, inputs, outputs, name=old.name)
    else:
        (keras.Model if isinstance(old, keras.Model) else keras.Layer).__init__(new, name=old.name)
    return new


def _attributes(old: keras.Layer, blank: keras.Layer) -> dict[str, Any]:
    """The attributes to copy: all but Keras' and the backend's records, patches and optimizers."""
    bare = vars(keras.Layer(name="bare"))
    settings = _SETTINGS | {name for name, x in bare.items() if x is None or isinstance(x, bool)}
    found = dict(vars(old))
    # PyTorch keeps these apart from the other attributes.
    found |= {**found.get("_parameters", {}), **found.get("_buffers", {})}
    for name, module in found.get("_modules", {}).items():
        if name != "_torch_params":
            found[name] = module

    def is_wanted(name: str, value: Any) -> bool:
        if name in vars(blank):
            return name in settings
        if callable(getattr(type(old), name, None)) and hasattr(value, "__wrapped__"):
            return False
        is_ours = str(getattr(value, "__module__", "")).startswith("keras_fastnorm.")
        return not (is_ours or name.startswith(_TENSORFLOWS) or isinstance(value, keras.Optimizer))

    return {name: value for name, value in found.items() if is_wanted(name, value)}


def _with_copies(value: Any, copies: dict[int, Any]) -> Any:
    """An attribute that refers to the copies wherever `value` refers to their originals."""
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, dict):
        return {key: _with_copies(x, copies) for key, x in value.items()}
    if isinstance(value, list | tuple | set):
        items = [_with_copies(x, copies) for x in value]
        if hasattr(value, "_fields"):
            return value.__class__(*items)
        return next(cls for cls in (list, tuple, set) if isinstance(value, cls))(items)
    if isinstance(value, types.MethodType):
        return types.MethodType(value.__func__, copies.get(id(value.__self__), value.__self__))
    if isinstance(value, functools.partial):
        function, args, kwargs = _with_copies((value.func, value.args, value.keywords), copies)
        return functools.partial(function, *args, **kwargs)
    if isinstance(value, types.FunctionType):
        return _rebound(value, copies)
    if keras.backend.backend() == "torch" and not isinstance(value, keras.Layer):
        # A tensor may be a view of a variable, and a module's parameters are variables' values.
        if keras.ops.is_tensor(value) and not value.requires_grad:
            return value.clone()
        if hasattr(value, "named_parameters"):
            return copy.deepcopy(value, dict(copies))
    return value


def _rebound(function: types.FunctionType, copies: dict[int, Any]) -> types.FunctionType:
    """`function` closed over the copies, so that `lambda x: x * self.gain` reads the new layer."""
    cells = function.__closure__ or ()
    held = [id(cell.cell_contents) if cell != types.CellType() else 0 for cell in cells]
    if copies.keys().isdisjoint(held):
        return function
    pairs = zip(held, cells, strict=True)
    closure = tuple(types.CellType(copies[key]) if key in copies else cell for key, cell in pairs)
    new = types.FunctionType(
        function.__code__, function.__globals__, function.__name__, function.__defaults__, closure
    )
    new.__kwdefaults__ = function.__kwdefaults__
    return new
