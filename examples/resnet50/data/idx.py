"""MNIST-style IDX files, gzipped or not."""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np

from resnet50.data.source import Source, Split, missing_validation
from resnet50.messages import RunError

_NAME = re.compile(r"(train|t10k|test)-(images|labels)[-.]idx\d-ubyte(\.gz)?")
_UNSIGNED_BYTES = b"\x00\x00\x08"


def read(data_dir: Path, with_validation: bool) -> Source | None:
    """Loads the files into memory, or returns None if the folder has another layout."""
    files = {
        ("train" if match[1] == "train" else "t10k", match[2]): path
        for path in sorted(data_dir.iterdir())
        if (match := _NAME.fullmatch(path.name))
    }
    if not files:
        return None

    def split(name: str) -> Split:
        for part, rank in (("images", 3), ("labels", 1)):
            if (name, part) not in files:
                what = f"{data_dir} has no {name}-{part}-idx{rank}-ubyte file"
                raise RunError(what) if name == "train" else missing_validation(what)
        return _read_split(files[name, "images"], files[name, "labels"])

    source = Source("IDX", split("train"), split("t10k") if with_validation else None)
    source.check_labels()
    return source


def _read_split(images_path: Path, labels_path: Path) -> Split:
    images, labels = _read_array(images_path), _read_array(labels_path)
    shape = images.shape
    if images.ndim == 3:
        images = images[..., np.newaxis]
    if images.ndim != 4 or images.shape[3] not in (1, 3) or 0 in shape[1:]:
        raise RunError(f"{images_path} has shape {shape}; expected grey or RGB images")
    if labels.shape != shape[:1]:
        raise RunError(
            f"{labels_path} has shape {labels.shape}; expected one label for each of the "
            f"{len(images)} images in {images_path.name}"
        )
    return Split(str(labels_path), images, labels.astype(np.int64))


def _read_array(path: Path) -> np.ndarray:
    content = path.read_bytes()
    # Browsers unpack downloads and keep the name, so the content decides.
    if content.startswith(b"\x1f\x8b"):
        try:
            content = gzip.decompress(content)
        except (EOFError, gzip.BadGzipFile, zlib.error) as fault:
            raise RunError(f"{path} is truncated or corrupt: {fault}") from fault

    if not _UNSIGNED_BYTES.startswith(content[:3]):
        raise RunError(f"{path} is not an IDX file of unsigned bytes")
    if len(content) < 4 or len(content) < 4 + 4 * content[3]:
        raise RunError(f"{path} is truncated: it ends inside its header")
    rank = content[3]
    if not 1 <= rank <= 4:
        raise RunError(f"{path} declares {rank} dimensions; expected 1 to 4")
    shape = struct.unpack_from(f">{rank}I", content, 4)
    values = np.frombuffer(content, np.uint8)[4 + 4 * rank :]
    if values.size != math.prod(shape):
        problem = "truncated" if values.size < math.prod(shape) else "too long"
        raise RunError(f"{path} is {problem}: {values.size} bytes of data for shape {shape}")
    return values.reshape(shape)
