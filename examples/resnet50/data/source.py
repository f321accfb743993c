"""The description of a data set, whatever its layout on disk."""

import os
import zlib
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from resnet50.data.choices import PixelRange
from resnet50.messages import RunError, warn

# Far above any public image set, yet low enough that a garbled label cannot exhaust memory.
_MAX_CLASSES = 100_000


class StoredImage(NamedTuple):
    """Where an encoded image lies: a whole file, or `length` bytes of one."""

    path: str
    offset: int = 0
    length: int = -1

    def read(self) -> bytes:
        with open(self.path, "rb") as file:
            file.seek(self.offset)
            return file.read(self.length)

    def __str__(self) -> str:
        return self.path if self.length < 0 else f"{self.path} at byte {self.offset}"


@dataclass(frozen=True)
class Split:
    """Labels from 0, and their images: uint8 pixels shaped (n, h, w, 1 or 3), or stored ones."""

    origin: str
    images: np.ndarray | list[StoredImage]
    labels: np.ndarray

    def __post_init__(self) -> None:
        if not len(self.labels):
            raise RunError(f"{self.origin} holds no images")

    def checksum(self) -> str:
        """A CRC of the labels and the pixels or file names. Moving the data doesn't change it."""
        value = zlib.crc32(self.labels.tobytes())
        if isinstance(self.images, np.ndarray):
            return f"{zlib.crc32(np.ascontiguousarray(self.images).data, value):08x}"
        for path, offset, _ in self.images:
            value = zlib.crc32(os.fsencode(f"{os.path.basename(path)}{offset}"), value)
        return f"{value:08x}"


@dataclass(frozen=True)
class Source:
    layout: str
    train: Split
    validation: Split | None
    first_label: int = 0  # what the files call class 0
    folder_names: tuple[str, ...] = ()
    skipped_files: int = 0
    format_1_train: Split | None = None  # as checkpoint format 1 listed it, if that differs
    pixel_range: PixelRange | None = None

    @property
    def num_classes(self) -> int:
        return int(self.train.labels.max()) + 1

    @property
    def class_names(self) -> list[str]:
        """In the order of the model's outputs."""
        return list(
            self.folder_names or (str(self.first_label + n) for n in range(self.num_classes))
        )

    @property
    def default_image_size(self) -> int:
        return 32 if isinstance(self.train.images, np.ndarray) else 224

    def describe(self) -> str:
        text = f"{self.layout}, {self.num_classes} classes"
        if names := self.folder_names:
            text += f" ({', '.join(names[:5])}{', ...' * (len(names) > 5)})"
        text += f", {len(self.train.labels)} training images"
        if self.validation:
            text += f"; {len(self.validation.labels)} for validation, from {self.validation.origin}"
        return text

    def for_checksum(self, checksum: object) -> "Source":
        """The source as a resumed run listed it, which under format 1 may have fewer images."""
        earlier = self.format_1_train
        if earlier is None or earlier.checksum() != checksum:
            return self
        more = len(self.train.labels) - len(earlier.labels)
        warn(
            f"this run goes on with the images that it began with; a new one would have {more} more"
        )
        return replace(self, train=earlier)

    def check_labels(self) -> None:
        """Refuses labels out of range."""
        _check_range(self.train, _MAX_CLASSES, self.first_label)
        if self.num_classes < 2:
            raise RunError(f"{self.train.origin} holds one class; training needs at least two")
        if self.validation:
            _check_range(self.validation, self.num_classes, self.first_label)
        if unused := self.num_classes - len(np.unique(self.train.labels)):
            warn(
                f"the largest label in {self.train.origin} makes {self.num_classes} classes, "
                f"{unused} of them with no training image"
            )


def missing_validation(what: str) -> RunError:
    return RunError(f"{what}; add validation data or pass --skip_eval")


def _check_range(split: Split, num_classes: int, first_label: int) -> None:
    outside = np.flatnonzero((split.labels < 0) | (split.labels >= num_classes))
    if outside.size:
        index = outside[0]
        where = split.images[index] if isinstance(split.images, list) else split.origin
        raise RunError(
            f"label {int(split.labels[index]) + first_label} in {where} is out of range: "
            f"expected {first_label} to {num_classes - 1 + first_label}"
        )
