"""Private names of Keras' saving and loading, checked on 3.12 to 3.16.

Keras gives a layer only its own part of a file. The model and the rest of the file are read from
the frames of Keras' functions on the stack.
"""

import inspect
import traceback
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import h5py
import keras
from keras.src.legacy.saving import legacy_h5_format
from keras.src.models.functional import Functional
from keras.src.saving import saving_lib
from keras.src.utils.naming import to_snake_case

from keras_fastnorm.compat import keras_api

# Runs on a layer just after a legacy `.h5` file has set its weights.
AFTER_LEGACY_LOAD = "finalize_state"

Shapes = list[tuple[int, ...]]


class Entry(NamedTuple):
    """What a file holds for a layer or an optimizer."""

    name: str
    shapes: dict[str, tuple[int, ...]]  # by each variable's key


class Load(NamedTuple):
    """A file that Keras is loading into a Functional model."""

    model: keras.Model
    entries: dict[str, Entry]  # by `keys_of`
    is_legacy: bool
    optimizers: list[tuple[Shapes, Shapes]]  # (saved, own) shapes of each that will be loaded
    stop: Callable[[], object]


def keys_of(layers: Sequence[keras.Layer], is_legacy: bool = False) -> dict[str, keras.Layer]:
    """A file's key for each layer: by class and position, or in a legacy file by position."""
    if is_legacy:
        return _legacy_keys((layer, bool(layer.weights)) for layer in layers)
    keys, counts = {}, dict.fromkeys(map(stem_of, layers), 0)
    for stem, layer in zip(map(stem_of, layers), layers, strict=True):
        keys[f"{stem}_{counts[stem]}" if counts[stem] else stem] = layer
        counts[stem] += 1
    return keys


def stem_of(layer: keras.Layer) -> str:
    """The prefix of a layer's key in a file, and of its automatic name."""
    return str(to_snake_case(type(layer).__name__))


def new_save() -> keras.Model | None:
    """The innermost Functional model that is being saved; None if we have seen this save."""
    calls = _calls_of(saving_lib._save_state)
    call = next((call for call in calls if isinstance(call["saveable"], Functional)), None)
    return call["saveable"] if call and _is_new(call["weights_store"], call["saveable"]) else None


def new_load() -> Load | None:
    """The load into a Functional model that is in progress; None if we have seen this load."""
    calls = _calls_of(saving_lib._load_state)
    if not calls:
        return _new_legacy_load()
    store = calls[0]["weights_store"]
    calls = [call for call in calls if call["weights_store"] is store]
    call = next((call for call in calls if isinstance(call["saveable"], Functional)), None)
    if not call or not isinstance(store, saving_lib.H5IOStore):
        return None
    if not _is_new(store, call["saveable"]):
        return None
    groups = _read(store)
    optimizers = {
        f"{outer['inner_path']}/{name}".lstrip("/"): value
        for outer in calls
        for name, value in vars(outer["saveable"]).items()
        if isinstance(value, keras.Optimizer)
    }
    states = []
    for path, optimizer in optimizers.items():
        saved = groups[path].shapes if path in groups else {}
        own = {f"vars/{i}": tuple(v.shape) for i, v in enumerate(optimizer.variables)}
        if own.keys() <= saved.keys() and f"vars/{len(own)}" not in saved and optimizer.built:
            states.append(([saved[key] for key in own], list(own.values())))

    def stop() -> None:
        # Keras keeps loading after an error, but skips what it has visited. So mark the rest.
        rest = [*keras_api.all_layers(calls[-1]["saveable"]), *optimizers.values()]
        call["visited_saveables"].update(map(id, rest))
        # Keras shows only the first error, and earlier ones may be mere effects of ours.
        call["failed_saveables"].clear()
        call["error_msgs"].clear()

    parent = f"{call['inner_path']}/layers".lstrip("/")
    paths = {path: path.rpartition("/") for path in groups}
    entries = {key: groups[path] for path, (above, _, key) in paths.items() if above == parent}
    return Load(call["saveable"], entries, False, states, stop)


def _new_legacy_load() -> Load | None:
    calls = _calls_of(legacy_h5_format.load_weights_from_hdf5_group)
    if not calls:
        return None
    group, model = calls[0]["group"], calls[0]["model"]
    if not isinstance(model, Functional) or not _is_new(group, model):
        return None
    groups = _groups([group])
    names = legacy_h5_format.load_attributes_from_hdf5_group(group, "layer_names")
    layers = [Entry(name, groups[name].shapes) for name in names]
    return Load(model, _legacy_keys((x, bool(x.shapes)) for x in layers), True, [], lambda: None)


def _legacy_keys(items: Iterable[tuple[Any, bool]]) -> dict[str, Any]:
    """Keys a legacy file's layers by position. Any without weights counts as an activation."""
    keys, counts = {}, {"layer": 0, "activation": 0}
    for item, has_weights in items:
        stem = "layer" if has_weights else "activation"
        keys[f"{stem}_{counts[stem]}"] = item
        counts[stem] += 1
    return keys


def _calls_of(function: Any) -> list[dict[str, Any]]:
    """The local variables of each running call of `function`, innermost first."""
    frames = traceback.walk_stack(inspect.currentframe())
    return [frame.f_locals for frame, _ in frames if frame.f_code is function.__code__]


def _is_new(file: Any, model: keras.Model) -> bool:
    seen = vars(file).setdefault("_keras_fastnorm_seen", set())
    is_new = id(model) not in seen
    seen.add(id(model))
    return is_new


def _read(store: Any) -> dict[str, Entry]:
    if not isinstance(store, saving_lib.ShardedH5IOStore):
        return _groups([store.h5_file])
    names = sorted(set(keras.tree.flatten(store.sharding_config["weight_map"])))

    def shards() -> Iterable[h5py.File]:
        for name in names:
            with h5py.File(store.path.with_name(name), "r") as shard:
                yield shard

    return _groups(shards())


def _groups(files: Iterable[h5py.Group]) -> dict[str, Entry]:
    """Each group by its path, with the variables at any depth in it. No value is read."""
    groups: dict[str, Entry] = {}

    def visit(path: str, item: Any) -> None:
        parts = path.replace("_layer_checkpoint_dependencies", "layers").split("/")  # Keras 2.13's
        if isinstance(item, h5py.Dataset):
            for depth in range(1, len(parts)):
                groups["/".join(parts[:depth])].shapes["/".join(parts[depth:])] = item.shape
        elif isinstance(item, h5py.Group):
            groups.setdefault("/".join(parts), Entry("", {}))
            if parts[-1] == "vars" and "name" in item.attrs and len(parts) > 1:
                owner = "/".join(parts[:-1])
                groups[owner] = groups[owner]._replace(name=item.attrs["name"])

    for file in files:
        file.visititems(visit)  # which follows no link to another file
    return groups
