"""Finds and checks a data set. Nothing that this module imports needs TensorFlow."""

from dataclasses import replace
from pathlib import Path

from resnet50.data import folders, idx, records, synthetic
from resnet50.data.choices import Choices
from resnet50.data.source import Source
from resnet50.messages import RunError

__all__ = ["Choices", "Source", "load"]

_NO_CHOICES = Choices()


def load(
    data_dir: Path | None, choices: Choices = _NO_CHOICES, *, with_validation: bool = True
) -> Source:
    """Recognises the layout of `data_dir` and indexes it. None gives synthetic data."""
    if data_dir is None:
        return synthetic.make(with_validation)
    try:
        _check_folder("data_dir", data_dir)
        if choices.validation_dir:
            _check_folder("validation_dir", choices.validation_dir)
        # The order matters: any file named train-* looks like a TFRecord, and any folder a class.
        source = (
            folders.read(data_dir, choices, with_validation)
            or idx.read(data_dir, with_validation)
            or records.read(data_dir, with_validation)
            or folders.read_unsplit(data_dir, choices, with_validation)
        )
    except OSError as fault:
        raise RunError(f"cannot read {fault.filename or data_dir}: {fault.strerror}") from fault
    if source is None:
        raise RunError(
            f"--data_dir {data_dir} holds no class folders, in itself or in train/, no train-* "
            "TFRecords and no train-images-idx3-ubyte file"
        )
    if choices.validation_dir and not source.folder_names:
        raise RunError(f"--validation_dir needs class folders, but {data_dir} is {source.layout}")
    return replace(source, pixel_range=choices.pixel_range)


def _check_folder(flag: str, folder: Path) -> None:
    if not folder.is_dir():
        problem = "is not a folder" if folder.exists() else "does not exist"
        raise RunError(f"--{flag} {folder} {problem}")
    if not any(folder.iterdir()):
        raise RunError(f"--{flag} {folder} is empty")
