"""Class folders: inside a training and a validation folder, or with no split."""

import collections
import os
from pathlib import Path

import numpy as np

from resnet50.data.listing import Listing, is_folder, visible
from resnet50.data.source import Source, Split, StoredImage
from resnet50.messages import RunError, warn

# In any case. Of several, the first is taken.
_TRAIN = ("train", "training")
_VALIDATION = ("val", "validation", "valid", "dev")
_TEST = ("test", "testing")
_HELD_OUT = 0.1


def read(data_dir: Path, with_validation: bool) -> Source | None:
    """Lists the images, or returns None if there is no training folder of class folders."""
    train_dir = _find(data_dir, _TRAIN)
    if train_dir is None or not _has_folders(train_dir):
        return None
    other = _find(data_dir, _VALIDATION + _TEST) if with_validation else None
    if other and other.name.lower() in _TEST and not _has_folders(other):
        warn(f"{other} has no class folders, and so no labels to evaluate with")
        other = None
    return _source(Listing(train_dir), Listing(other) if other else None, with_validation)


def read_unsplit(data_dir: Path, with_validation: bool) -> Source | None:
    """The same for class folders in `data_dir` itself."""
    if not _has_folders(data_dir):
        return None
    names = {entry.name.lower() for entry in visible(data_dir) if entry.is_dir()}
    other = _find(data_dir, _VALIDATION + _TEST)
    # A class may be called "train" or "test". But splits must not pass for classes.
    if names <= {*_TRAIN, *_VALIDATION, *_TEST} or (other and _has_folders(other)):
        return None
    return _source(Listing(data_dir), None, with_validation)


def _find(data_dir: Path, names: tuple[str, ...]) -> Path | None:
    entries = sorted(visible(data_dir), key=lambda entry: not entry.name.islower())
    found = (e for name in names for e in entries if e.name.lower() == name and is_folder(e))
    return next((Path(entry.path) for entry in found), None)


def _has_folders(folder: Path) -> bool:
    return any(entry.is_dir() for entry in visible(folder))


def _source(listed: Listing, other: Listing | None, with_validation: bool) -> Source:
    for name, images in listed.classes.items():
        if not images:
            raise RunError(f"{listed.folder / name} holds no images")
    names, origin, classes = sorted(listed.classes), str(listed.folder), listed.classes
    validation = None
    if other:
        validation = _split(str(other.folder), other.classes, names)
    elif with_validation:
        classes, held = _hold_out(listed)
        validation = _split(f"a held-out {_HELD_OUT:.0%} of {origin}", held, names)

    earlier = {name: [x for x in own if x not in listed.new] for name, own in classes.items()}
    differs = listed.new and all(earlier.values())
    skipped = listed.skipped + (other.skipped if other else [])
    source = Source(
        "class folders",
        _split(origin, classes, names),
        validation,
        folder_names=tuple(names),
        skipped_files=len(skipped),
        format_1_train=_split(origin, earlier, names) if differs else None,
    )
    source.check_labels()
    if skipped:
        suffixes = collections.Counter(os.path.splitext(path)[1].lower() for path in skipped)
        kinds = ", ".join(f"{n} {suffix or 'other'}" for suffix, n in suffixes.most_common(5))
        warn(f"skipped what is no image in a class folder: {kinds}; the first is {skipped[0]}")
    return source


def _hold_out(listed: Listing) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
    """Of each class that has two images or more. All runs hold out the same, to be comparable."""
    kept, held, random = {}, {}, np.random.RandomState(0)  # Its stream never changes.
    for name, images in sorted(listed.classes.items()):
        count = min(len(images) - 1, max(1, round(_HELD_OUT * len(images))))
        chosen = set(random.permutation(len(images))[:count].tolist())
        held[name] = [image for index, image in enumerate(images) if index in chosen]
        kept[name] = [image for index, image in enumerate(images) if index not in chosen]
    if not any(held.values()):
        raise RunError(
            f"{listed.folder} has too few images to hold any out; add validation data or pass "
            "--skip_eval"
        )
    return kept, held


def _split(origin: str, classes: dict[str, list[str]], names: list[str]) -> Split:
    numbers = {name: number for number, name in enumerate(names)}
    if unknown := classes.keys() - numbers.keys():
        raise RunError(f"{origin} has the class {min(unknown)!r}, which the training set lacks")
    images = [StoredImage(path) for members in classes.values() for path in members]
    labels = [numbers[name] for name, members in classes.items() for _ in members]
    return Split(origin, images, np.array(labels, np.int64))
