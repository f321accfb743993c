"""Lists the images in a folder of class folders, and counts what it leaves out."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from resnet50.data.decoding import SUFFIXES
from resnet50.messages import RunError

_LITTER = ("__macosx", "thumbs.db", "desktop.ini", "@eadir")
_FORMAT_1_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".gif")


class Listing:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.classes: dict[str, list[str]] = {}  # each one's images, by its name
        self.skipped: list[str] = []  # what is no image, or lies in no class
        self.new: set[str] = set()  # the images that a run of checkpoint format 1 did not see
        for entry in visible(folder):
            if is_folder(entry):
                # macOS stores an accent as a character of its own; other systems do not.
                images = self.classes.setdefault(unicodedata.normalize("NFC", entry.name), [])
                images.extend(self._images(entry.path, linked=False))
            else:
                self.skipped.append(entry.path)
        if not self.classes:
            raise RunError(f"{folder} holds no class folders")

    def _images(self, folder: str, linked: bool) -> Iterator[str]:
        for entry in visible(folder):
            name = entry.name.lower()
            if not entry.is_dir() and os.path.splitext(name)[1] in SUFFIXES:
                if linked or not name.endswith(_FORMAT_1_SUFFIXES):
                    self.new.add(entry.path)
                yield entry.path
            elif is_folder(entry) and not _leads_back(entry):
                yield from self._images(entry.path, linked or entry.is_symlink())
            else:
                self.skipped.append(entry.path)


def visible(folder: str | Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        kept = [e for e in entries if e.name[0] != "." and not e.name.lower().startswith(_LITTER)]
    return sorted(kept, key=lambda entry: entry.name)


def is_folder(entry: os.DirEntry[str]) -> bool:
    """Raises for a link to nothing, which may have been one."""
    if entry.is_symlink() and not os.path.exists(entry.path):
        raise RunError(
            f"{entry.path} is a link to {os.readlink(entry.path)}, which does not exist; "
            "mend or remove it"
        )
    return entry.is_dir()


def _leads_back(entry: os.DirEntry[str]) -> bool:
    """Whether it is a link to a folder that holds it."""
    if not entry.is_symlink():
        return False
    path = Path(entry.path).absolute()
    return any(parent.resolve().is_relative_to(path.resolve()) for parent in path.parents)
