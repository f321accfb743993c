"""ImageNet TFRecords: train-* and validation-* files of tf.train.Example.

Counting images and classes needs every label but no pixel. So the records are walked in place,
stepping over the images, where TensorFlow's reader would read the whole data set first.
"""

import mmap
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from resnet50.data.source import Source, Split, StoredImage, missing_validation
from resnet50.messages import RunError

# A record is its length, a checksum, the payload, and another checksum.
_HEADER = struct.Struct("<Q4x")
_FOOTER_SIZE = 4
_FIRST_LABEL = 1
# Protocol buffer wire types, and the fields of a Feature.
_VARINT, _DELIMITED = 0, 2
_BYTES_LIST, _INT64_LIST = 1, 3


def read(data_dir: Path, with_validation: bool) -> Source | None:
    """Indexes the records, or returns None if the folder has another layout."""
    train = _read_split(data_dir, "train")
    if train is None:
        return None
    validation = _read_split(data_dir, "validation") if with_validation else None
    if with_validation and validation is None:
        raise missing_validation(f"{data_dir} has no validation-* records")
    source = Source("TFRecords", train, validation)
    source.check_labels(_FIRST_LABEL)
    return source


def _read_split(data_dir: Path, name: str) -> Split | None:
    found = [*data_dir.glob(f"{name}-*"), *data_dir.glob(f"{name}/{name}-*")]
    shards = sorted(path for path in found if not path.is_dir())
    if not shards:
        return None
    entries = [entry for shard in shards for entry in _read_shard(shard)]
    labels = np.array([label for _, label in entries], np.int64) - _FIRST_LABEL
    return Split(str(shards[0].with_name(f"{name}-*")), [image for image, _ in entries], labels)


def _read_shard(path: Path) -> Iterator[tuple[StoredImage, int]]:
    name, size = str(path), path.stat().st_size
    if size == 0:
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        at = 0
        while at < size:
            start = at + _HEADER.size
            stop = start + (_HEADER.unpack_from(content, at)[0] if start <= size else 0)
            if stop + _FOOTER_SIZE > size:
                raise RunError(
                    f"{path} is truncated, or not an uncompressed TFRecord file: "
                    f"the record at byte {at} runs past its end"
                )
            try:
                image, label = _parse_example(content, range(start, stop))
            except (ValueError, IndexError) as fault:
                raise RunError(f"{path}: bad record at byte {at}: {fault}") from fault
            yield StoredImage(name, image.start, len(image)), label
            at = stop + _FOOTER_SIZE


def _parse_example(content: mmap.mmap, example: range) -> tuple[range, int]:
    """Returns where the encoded image lies, and the label."""
    features = {}
    for _, entry in _fields(content, dict(_fields(content, example)).get(1, range(0))):
        pair = dict(_fields(content, entry))
        if 1 in pair and 2 in pair:
            features[content[pair[1].start : pair[1].stop]] = pair[2]

    def first_value(name: str, kind: int) -> range:
        values = dict(_fields(content, features.get(name.encode(), range(0)))).get(kind, range(0))
        for _, value in _fields(content, values):
            return value
        raise ValueError(f"it has no {'bytes' if kind == _BYTES_LIST else 'int64'} feature {name}")

    image = first_value("image/encoded", _BYTES_LIST)
    label, _ = _varint(content, first_value("image/class/label", _INT64_LIST).start)
    # Negative numbers are stored in two's complement.
    return image, (label + 2**63) % 2**64 - 2**63


def _fields(content: mmap.mmap, message: range) -> Iterator[tuple[int, range]]:
    """Yields the number of each field of a protocol buffer message, and where its value lies."""
    at = message.start
    while at < message.stop:
        tag, start = _varint(content, at)
        value, at = _varint(content, start)
        if tag & 7 == _DELIMITED:
            start, at = at, at + value
        if tag & 7 not in (_VARINT, _DELIMITED) or at > message.stop:
            raise ValueError("it is not a tf.train.Example")
        yield tag >> 3, range(start, at)


def _varint(content: mmap.mmap, at: int) -> tuple[int, int]:
    value = 0
    for index in range(10):
        byte = content[at + index]
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, at + index + 1
    raise ValueError("it is not a tf.train.Example")
