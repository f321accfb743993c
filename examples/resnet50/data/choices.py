"""The flags that say how to read a data set, where its files don't. `finetune.py` has them too."""

import math
import os
import re
from dataclasses import dataclass
from pathlib import Path

from absl import flags

from resnet50.messages import RunError

# The values that stand for black and for white.
PixelRange = tuple[float, float]


@dataclass(frozen=True)
class Choices:
    validation_dir: Path | None = None
    ignore_folders: tuple[str, ...] = ()
    folders_are_classes: bool = False
    pixel_range: PixelRange | None = None


def define_flags(module_name: str) -> None:
    """Defines the flags as that module's own, so that its --help lists them."""
    flags.DEFINE_string(
        "validation_dir",
        None,
        "Class folders to validate on. Default: val/ or test/ in --data_dir, or a held-out tenth.",
        module_name=module_name,
    )
    flags.DEFINE_list(
        "ignore_folders", [], "Names of folders that are no class.", module_name=module_name
    )
    flags.DEFINE_bool(
        "folders_are_classes",
        False,
        "Take the folders for classes, also where they look like splits or unlike each other.",
        module_name=module_name,
    )
    flags.DEFINE_string(
        "pixel_range",
        None,
        "BLACK,WHITE for images of more than 8 bits, such as 0,1023. Default: the file's range.",
        module_name=module_name,
    )


def from_flags(given: flags.FlagValues) -> Choices:
    return Choices(
        validation_dir=local_path("validation_dir", given.validation_dir),
        ignore_folders=tuple(name.rstrip("/") for name in given.ignore_folders),
        folders_are_classes=given.folders_are_classes,
        pixel_range=_pixel_range(given.pixel_range),
    )


def local_path(flag: str, text: str | None) -> Path | None:
    # An unset shell variable must not pass for the current folder or for synthetic data.
    if text == "":
        raise RunError(f"--{flag} is empty; give a folder or leave the flag out")
    if text and re.match(r"\w+://", text):
        raise RunError(f"--{flag} must be a local or mounted folder, not the address {text}")
    # Shells leave the tilde of --flag=~/folder alone.
    return None if text is None else Path(os.path.expanduser(text))


def _pixel_range(text: str | None) -> PixelRange | None:
    if text is None:
        return None
    try:
        black, white = map(float, text.split(","))
    except ValueError:
        black = white = math.nan
    if not -math.inf < black < white < math.inf:
        raise RunError(f"--pixel_range must be two rising numbers, such as 0,1023, not {text!r}")
    return black, white
