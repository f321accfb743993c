"""Class folders: inside a training and a validation folder, or with no split."""

import collections
import os
from collections.abc import Collection
from pathlib import Path

import numpy as np

from resnet50.data import ambiguity
from resnet50.data.choices import Choices
from resnet50.data.listing import Listing, chosen, class_name, has_own_images, is_folder, subfolders
from resnet50.data.source import Source, Split, StoredImage
from resnet50.messages import RunError, warn

# Folder names, matched case-insensitively. If several exist, the first listed is taken.
_TRAIN = ("train", "training")
_VALIDATION = ("val", "validation", "valid", "dev")
_TEST = ("test", "testing")
_SPLITS = {*_TRAIN, *_VALIDATION, *_TEST}
_HELD_OUT = 0.1


def read(data_dir: Path, choices: Choices, with_validation: bool) -> Source | None:
    """Lists the images, or returns None if there is no training folder of class folders."""
    train_dir = _find(data_dir, _TRAIN, choices)
    if train_dir is None or not subfolders(train_dir, choices):
        return None
    other = choices.validation_dir or _find(data_dir, _VALIDATION + _TEST, choices, with_validation)
    if other is None and len(beside := _class_like(data_dir, choices)) > 1:
        if choices.folders_are_classes:
            return None
        raise RunError(
            f"{train_dir} may be the training set, or a class like {beside[0]} and {beside[1]}; "
            f"pass {ambiguity.flag('data_dir', train_dir)} or --folders_are_classes"
        )
    is_test = other and other != choices.validation_dir and other.name.lower() in _TEST
    if other and is_test and not subfolders(other, choices):
        if with_validation:
            warn(f"{other} has no class folders, and so no labels to evaluate with")
        other = None
    listed = _training_classes(_unwrapped(train_dir, choices), choices)
    return _source(listed, other, choices, with_validation)


def read_unsplit(data_dir: Path, choices: Choices, with_validation: bool) -> Source | None:
    """As `read`, for class folders in `data_dir` itself, or a layout inside its only folder."""
    names = {folder.name.lower() for folder in subfolders(data_dir, choices)}
    # A class may be called "train" or "test". But splits must not pass for classes.
    if not names or (names <= _SPLITS and not choices.folders_are_classes):
        return None
    if inner := _wrapped(data_dir, choices):
        arguments = inner, choices, with_validation
        return read(*arguments) or read_unsplit(*arguments)
    listed = _training_classes(data_dir, choices)
    if not choices.folders_are_classes:
        ambiguity.check_not_splits(listed)
        other = _find(data_dir, _VALIDATION + _TEST, choices)
        if other and subfolders(other, choices):
            return None
    return _source(listed, choices.validation_dir, choices, with_validation)


def _find(
    data_dir: Path, names: tuple[str, ...], choices: Choices, needed: bool = True
) -> Path | None:
    """The first folder with one of these names. A broken link is an error only if `needed`."""
    entries = sorted(chosen(data_dir, choices), key=lambda entry: not entry.name.islower())
    named = (entry for name in names for entry in entries if entry.name.lower() == name)
    found = (entry for entry in named if (is_folder(entry) if needed else entry.is_dir()))
    return next((Path(entry.path) for entry in found), None)


def _class_like(data_dir: Path, choices: Choices) -> list[Path]:
    folders = subfolders(data_dir, choices)
    return [own for own in folders if own.name.lower() not in _SPLITS and has_own_images(own)]


def _wrapped(folder: Path, choices: Choices) -> Path | None:
    """The only subfolder, if that holds folders and no images, as after unpacking an archive."""
    inner = subfolders(folder, choices)
    if len(inner) == 1 and not has_own_images(inner[0]) and subfolders(inner[0], choices):
        return inner[0]
    return None


def _unwrapped(folder: Path, choices: Choices, classes: Collection[str] = ()) -> Path:
    while (inner := _wrapped(folder, choices)) and class_name(inner.name) not in classes:
        folder = inner
    return folder


def _training_classes(folder: Path, choices: Choices) -> Listing:
    listed = Listing(folder, choices)
    for name, own in listed.classes.items():
        if not own.images:
            advice = ambiguity.flag("ignore_folders", name)
            raise RunError(f"{own.path} holds no images; if it is no class, pass {advice}")
    return listed


def _source(
    listed: Listing, validation_dir: Path | None, choices: Choices, with_validation: bool
) -> Source:
    names, origin, classes = sorted(listed.classes), str(listed.folder), listed.images()
    validation_dir = validation_dir and _unwrapped(validation_dir, choices, names)
    if not choices.folders_are_classes:
        confirmed = subfolders(validation_dir, choices) if validation_dir else []
        ambiguity.check_alike(listed, {class_name(folder.name) for folder in confirmed})

    validation, skipped = None, listed.skipped
    if validation_dir and with_validation:
        other = Listing(validation_dir, choices)
        validation = _split(str(validation_dir), other.images(), names)
        skipped = skipped + other.skipped
    elif with_validation:
        classes, held = _hold_out(listed)
        validation = _split(f"a held-out {_HELD_OUT:.0%} of {origin}", held, names)

    earlier = {name: [x for x in own if x not in listed.new] for name, own in classes.items()}
    differs = listed.new and all(earlier.values())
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
    """Splits each class into kept and held-out images, the same way in every run."""
    kept, held, random = {}, {}, np.random.RandomState(0)  # Its stream is stable across releases.
    for name, images in sorted(listed.images().items()):
        count = min(len(images) - 1, max(1, round(_HELD_OUT * len(images))))
        drawn = set(random.permutation(len(images))[:count].tolist())
        held[name] = [image for index, image in enumerate(images) if index in drawn]
        kept[name] = [image for index, image in enumerate(images) if index not in drawn]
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
