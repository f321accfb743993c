"""Raises an error where a data set's layout leaves it unclear whether its folders are classes."""

import re
import shlex
import statistics
from collections.abc import Collection
from pathlib import Path

from resnet50.data.listing import ClassFolder, Listing
from resnet50.messages import RunError

_SPLIT_WORD = re.compile(r"train(ing)?|val(id(ation)?)?|test(ing)?")
# Two folders, and what makes them look like splits.
_Found = tuple[tuple[ClassFolder, ClassFolder], str] | None


def check_not_splits(listed: Listing) -> None:
    """Refuses `training_set/` beside `test_set/`, under any names."""
    found = _same_subfolders(listed) or _same_name(listed)
    if found is None:
        return
    pair, evidence = found
    # Guess which one is the training set. The guess affects only the message's advice.
    train, other = sorted(
        pair, key=lambda own: ("train" not in own.path.name.lower(), -len(own.images))
    )
    raise RunError(
        f"{train.path} and {other.path} {evidence}, so they may be splits or classes; for splits "
        f"pass {flag('data_dir', train.path)} {flag('validation_dir', other.path)}, with a "
        "folder for each class in both; for classes pass --folders_are_classes"
    )


def check_alike(listed: Listing, confirmed: Collection[str]) -> None:
    """Refuses a stray folder such as `runs/`. Classes in the validation set are `confirmed`."""
    folders = listed.classes.values()
    depth = statistics.median_low(own.depth for own in folders)
    size = statistics.median_high(len(own.images) for own in folders if own.depth <= depth)
    total = sum(len(own.images) for own in folders)
    others_are_usual = sum(own.other_files > 0 for own in folders) > len(folders) / 2
    for name, own in listed.classes.items():
        if name in confirmed:
            continue
        count, deeper = len(own.images), own.depth > depth
        few, others = count <= size / 2, 0 if others_are_usual else own.other_files
        if sum(sub != name and sub in listed.classes for sub in own.subfolders) > 1:
            cause = "its subfolders have the names of the folders beside it"
            advice = f"{flag('validation_dir', own.path)}, {flag('ignore_folders', name)}"
        elif deeper and len(own.subfolders) > 1 and count > total / 2:
            cause = "it holds most of the images, in subfolders, as a training set would"
            advice = f"{flag('data_dir', own.path)}, {flag('ignore_folders', name)}"
        # Real classes differ in size, depth and other files too, so one difference is not enough.
        elif (deeper and (few or others)) or (few and others > count):
            cause = (
                f"unlike the folders beside it, it has {count} image(s)"
                f"{' in subfolders' * deeper} and {own.other_files} other file(s)"
            )
            advice = flag("ignore_folders", name)
        else:
            continue
        raise RunError(
            f"{own.path} may be no class: {cause}; pass {advice} or --folders_are_classes"
        )


def flag(name: str, value: str | Path) -> str:
    """A flag with its value, quoted for a shell."""
    return f"--{name}={shlex.quote(str(value))}"


def _same_subfolders(listed: Listing) -> _Found:
    first_owners: dict[str, ClassFolder] = {}
    for own in listed.classes.values():
        if own.depth == 0:
            continue
        for name in sorted(own.subfolders):
            other = first_owners.setdefault(name, own)
            if other is own:
                continue
            fewer, more = sorted((own.subfolders, other.subfolders), key=len)
            # Classes often share one name, as in `cat/images/` and `dog/images/`.
            if len(shared := fewer & more) > 1 or fewer < more:
                names = ", ".join(sorted(shared)[:3])
                return (other, own), f"have subfolders of the same names ({names})"
    return None


def _same_name(listed: Listing) -> _Found:
    """Finds splits whose names differ only in the split, as `train_images/` and `test_images/`."""
    by_rest: dict[str, ClassFolder] = {}
    for name, own in listed.classes.items():
        rest, words = _SPLIT_WORD.subn("*", name.lower())
        # With nothing else in their names, "train" and "test" may be two classes of many.
        if words and rest != "*" and (other := by_rest.setdefault(rest, own)) is not own:
            return (other, own), "differ in name only as splits do"
    return None
