"""Finds and checks a data set. Nothing that this module imports needs TensorFlow."""

from pathlib import Path

from resnet50.data import folders, idx, records, synthetic
from resnet50.data.source import Source
from resnet50.messages import RunError

__all__ = ["Source", "load"]


def load(data_dir: Path | None, *, with_validation: bool = True) -> Source:
    """Recognises the layout of `data_dir` and indexes it. None gives synthetic data."""
    if data_dir is None:
        return synthetic.make(with_validation)
    try:
        if not data_dir.is_dir():
            problem = "is not a folder" if data_dir.exists() else "does not exist"
            raise RunError(f"--data_dir {data_dir} {problem}")
        if not any(data_dir.iterdir()):
            raise RunError(f"--data_dir {data_dir} is empty")
        # Any file named train-* passes for a record, and any folder for a class.
        for read in (folders.read, idx.read, records.read, folders.read_unsplit):
            if source := read(data_dir, with_validation):
                return source
    except OSError as fault:
        raise RunError(f"cannot read {fault.filename or data_dir}: {fault.strerror}") from fault
    raise RunError(
        f"--data_dir {data_dir} holds no class folders, in itself or in train/, no train-* "
        "TFRecords and no train-images-idx3-ubyte file"
    )
