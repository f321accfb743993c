"""Lists the images in a folder of class folders, and counts what it leaves out."""

import collections
import os
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from resnet50.data.choices import Choices
from resnet50.data.decoding import SUFFIXES
from resnet50.folder import CURVES, HISTORY, LOCK
from resnet50.messages import RunError

_LITTER = ("__macosx", "thumbs.db", "desktop.ini", "@eadir")
_FORMAT_1_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".gif")


@dataclass
class ClassFolder:
    path: Path
    images: list[str] = field(default_factory=list)
    other_files: int = 0
    subfolders: set[str] = field(default_factory=set)  # names of those with images, at any depth
    images_by_depth: collections.Counter[int] = field(default_factory=collections.Counter)

    @property
    def depth(self) -> int:
        """How many folders down most of its images lie."""
        return min(self.images_by_depth, key=lambda depth: (-self.images_by_depth[depth], depth))


class Listing:
    def __init__(self, folder: Path, choices: Choices) -> None:
        self.folder = folder
        self.classes: dict[str, ClassFolder] = {}
        self.skipped: list[str] = []  # files that aren't images, or are in no class
        self.new: set[str] = set()  # the images that a run of checkpoint format 1 did not see
        for entry in chosen(folder, choices):
            if is_folder(entry) and not _is_output(entry.path):
                own = self.classes.setdefault(class_name(entry.name), ClassFolder(Path(entry.path)))
                self._add(own, entry.path, depth=0, linked=False)
            else:
                self.skipped.append(entry.path)
        if not self.classes:
            raise RunError(f"{folder} holds no class folders")

    def images(self) -> dict[str, list[str]]:
        """Each class's image paths, by its name."""
        return {name: own.images for name, own in self.classes.items()}

    def _add(self, own: ClassFolder, folder: str, depth: int, linked: bool) -> None:
        entries = _visible(folder)
        names = {entry.name for entry in entries}
        for entry in entries:
            if not entry.is_dir() and _is_image(entry.name, names):
                if linked or not entry.name.lower().endswith(_FORMAT_1_SUFFIXES):
                    self.new.add(entry.path)
                own.images.append(entry.path)
                own.images_by_depth[depth] += 1
            elif is_folder(entry) and not _leads_back(entry):
                before = len(own.images)
                self._add(own, entry.path, depth + 1, linked or entry.is_symlink())
                if len(own.images) > before:
                    own.subfolders.add(class_name(entry.name))
            else:
                self.skipped.append(entry.path)
                own.other_files += 1


def class_name(folder_name: str) -> str:
    # macOS stores an accent as a character of its own; other systems do not.
    return unicodedata.normalize("NFC", folder_name)


def chosen(folder: Path, choices: Choices) -> list[os.DirEntry[str]]:
    """The folder's entries, without system files and those that the flags exclude."""
    ignored = {class_name(name) for name in choices.ignore_folders}
    entries = [entry for entry in _visible(folder) if class_name(entry.name) not in ignored]
    if aside := choices.validation_dir:
        return [e for e in entries if not (e.is_dir() and aside.samefile(e.path))]
    return entries


def subfolders(folder: Path, choices: Choices) -> list[Path]:
    """The subfolders that may be splits or classes."""
    entries = (e for e in chosen(folder, choices) if e.is_dir() and not _leads_back(e))
    return [Path(entry.path) for entry in entries if not _is_output(entry.path)]


def has_own_images(folder: Path) -> bool:
    names = {entry.name for entry in _visible(folder) if not entry.is_dir()}
    return any(_is_image(name, names) for name in names)


def is_folder(entry: os.DirEntry[str]) -> bool:
    """Whether the entry is a folder. Raises for a broken link, which may have led to one."""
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


def _visible(folder: str | Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        kept = [e for e in entries if e.name[0] != "." and not e.name.lower().startswith(_LITTER)]
    return sorted(kept, key=lambda entry: entry.name)


def _is_image(name: str, siblings: Collection[str]) -> bool:
    if name == CURVES and HISTORY in siblings:  # A trainer's own plot.
        return False
    return os.path.splitext(name)[1].lower() in SUFFIXES


def _is_output(folder: str) -> bool:
    """Whether it holds a trainer's --model_dir, at any depth, and no image."""
    found = False
    for _, _, names in os.walk(folder):
        if any(_is_image(name, names) for name in names):
            return False
        found = found or LOCK in names or CURVES in names
    return found
