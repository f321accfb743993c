"""Class folders: train/<class>/ and val/<class>/ or validation/<class>/."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from resnet50.data.source import Source, Split, StoredImage, missing_validation
from resnet50.messages import RunError

_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".gif")


def read(data_dir: Path, with_validation: bool) -> Source | None:
    """Lists the images, or returns None if the folder has another layout."""
    train_dir = data_dir / "train"
    if not train_dir.is_dir() or not any(entry.is_dir() for entry in _visible(str(train_dir))):
        return None
    train = _list_classes(train_dir)
    for name, images in train.items():
        if not images:
            raise RunError(f"{train_dir / name} holds no images ({', '.join(_SUFFIXES)})")
    numbers = {name: number for number, name in enumerate(sorted(train))}

    validation = None
    if with_validation:
        found = [data_dir / name for name in ("val", "validation") if (data_dir / name).is_dir()]
        if not found:
            raise missing_validation(f"{data_dir} has no val/ or validation/ folder")
        validation = _split(found[0], _list_classes(found[0]), numbers)

    source = Source("class folders", _split(train_dir, train, numbers), validation)
    source.check_labels()
    return source


def _split(folder: Path, classes: dict[str, list[StoredImage]], numbers: dict[str, int]) -> Split:
    if unknown := classes.keys() - numbers.keys():
        raise RunError(f"{folder} has the class {min(unknown)!r}, which the training set lacks")
    images = [image for members in classes.values() for image in members]
    labels = [numbers[name] for name, members in classes.items() for _ in members]
    return Split(str(folder), images, np.array(labels, np.int64))


def _list_classes(folder: Path) -> dict[str, list[StoredImage]]:
    classes: dict[str, list[StoredImage]] = {}
    for entry in _visible(str(folder)):
        if entry.is_dir():
            # macOS stores an accent as a character of its own; other systems do not.
            name = unicodedata.normalize("NFC", entry.name)
            classes.setdefault(name, []).extend(_list_images(entry.path))
    if not classes:
        raise RunError(f"{folder} holds no class folders")
    return classes


def _list_images(folder: str) -> Iterator[StoredImage]:
    for entry in _visible(folder):
        # Links to folders are not followed inside a class, where they could form a loop.
        if entry.is_dir(follow_symlinks=False):
            yield from _list_images(entry.path)
        elif entry.name.lower().endswith(_SUFFIXES):
            yield StoredImage(entry.path)


def _visible(folder: str) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        kept = [entry for entry in entries if not entry.name.startswith((".", "__MACOSX"))]
    return sorted(kept, key=lambda entry: entry.name)
