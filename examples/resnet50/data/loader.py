"""Reads a split's images in Python, since a graph could not name a bad one and carry on."""

import threading
from collections.abc import Iterable

import numpy as np

from resnet50.data.choices import PixelRange
from resnet50.data.decoding import UnreadableImageError, decode
from resnet50.data.source import Split, StoredImage
from resnet50.messages import RunError, warn


class Loader:
    def __init__(self, split: Split, pixel_range: PixelRange | None) -> None:
        self.split = split
        self._pixel_range = pixel_range
        self._unreadable: set[int] = set()
        self._lock = threading.Lock()

    def unreadable(self) -> np.ndarray:
        """For each image, whether it has proved unreadable."""
        found = np.zeros(len(self.split.labels), bool)
        with self._lock:
            found[list(self._unreadable)] = True
        return found

    def check_any_readable(self, indices: Iterable[int], where: str) -> None:
        """Raises one error if none of these images can be read, instead of a warning for each."""
        faults = {}
        for index in indices:
            try:
                self._read(index)
                break
            except UnreadableImageError as fault:
                faults[index] = str(fault)
        else:
            raise RunError(f"none of the images {where} can be read; {faults[min(faults)]}")
        for index, reason in faults.items():
            self._skip(index, reason)

    def load(self, index: int) -> np.ndarray | None:
        """An image's pixels, or None if it is unreadable. Raises once all have proved so."""
        # A bad image is tried again each time: a network file system's fault may pass.
        try:
            return self._read(index)
        except UnreadableImageError as fault:
            self._skip(index, str(fault))
        if len(self._unreadable) == len(self.split.labels):
            raise RunError(f"none of the images in {self.split.origin} can be read")
        return None

    def load_or_replace(self, index: np.ndarray, seed: np.ndarray) -> tuple[np.ndarray, np.int64]:
        """The pixels and index of this image or, if it is unreadable, of one picked by `seed`."""
        chosen, random = int(index), None
        while (pixels := self.load(chosen)) is None:
            random = random or np.random.default_rng(seed.tolist())
            chosen = int(random.integers(len(self.split.labels)))
        return pixels, np.int64(chosen)

    def load_or_blank(self, index: np.ndarray) -> tuple[np.ndarray, np.bool_]:
        """The pixels and True, or a blank and False if the image is unreadable or past the end."""
        pixels = self.load(int(index)) if index < len(self.split.labels) else None
        return (np.zeros((1, 1, 3), np.uint8), np.False_) if pixels is None else (pixels, np.True_)

    def _read(self, index: int) -> np.ndarray:
        image = self.split.images[index]
        if not isinstance(image, StoredImage):
            return image
        try:
            return decode(image.read(), self._pixel_range)
        except UnreadableImageError as fault:
            raise UnreadableImageError(f"{image}: {fault}") from fault
        except OSError as fault:
            raise UnreadableImageError(f"{image}: {fault.strerror}") from fault

    def _skip(self, index: int, reason: str) -> None:
        with self._lock:
            if index not in self._unreadable:
                self._unreadable.add(index)
                warn(f"skipping {reason}")
