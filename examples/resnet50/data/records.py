"""ImageNet TFRecords: train-* and validation-* files of tf.train.Example."""

import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from google.protobuf import descriptor_pb2, message, message_factory, text_format

from resnet50.data.source import Source, Split, StoredImage, missing_validation
from resnet50.messages import RunError

# A record is its length, a checksum, the payload, and another checksum.
_HEADER = struct.Struct("<Q4x")
_FOOTER_SIZE = 4
_FIRST_LABEL = 1

# The part of tf.train.Example that we read. TensorFlow's own class would need its slow import.
_SCHEMA = """name: "example"
    message_type { name: "Example" field { name: "features" number: 1 type_name: "Features" } }
    message_type { name: "Features"
        field { name: "entries" number: 1 label: LABEL_REPEATED type_name: "Entry" } }
    message_type { name: "Entry"
        field { name: "key" number: 1 type: TYPE_BYTES }
        field { name: "feature" number: 2 type_name: "Feature" } }
    message_type { name: "Feature"
        field { name: "bytes" number: 1 type_name: "Bytes" }
        field { name: "int64" number: 3 type_name: "Integers" } }
    message_type { name: "Bytes"
        field { name: "values" number: 1 label: LABEL_REPEATED type: TYPE_BYTES } }
    message_type { name: "Integers"
        field { name: "values" number: 1 label: LABEL_REPEATED type: TYPE_INT64 } }
"""
_Example = message_factory.GetMessages(
    [text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto())]
)["Example"]


def read(data_dir: Path, with_validation: bool) -> Source | None:
    """Indexes the records, or returns None if the folder has another layout."""
    train = _read_split(data_dir, "train")
    if train is None:
        return None
    validation = _read_split(data_dir, "validation") if with_validation else None
    if with_validation and validation is None:
        raise missing_validation(f"{data_dir} has no validation-* records")
    source = Source("TFRecords", train, validation, _FIRST_LABEL)
    source.check_labels()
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
    """Yields each image's place in the file, so that it can be read alone, and its label."""
    name, size = str(path), path.stat().st_size
    with path.open("rb") as file:
        while header := file.read(_HEADER.size):
            start, at = file.tell(), file.tell() - len(header)
            length = _HEADER.unpack(header)[0] if len(header) == _HEADER.size else 0
            if len(header) < _HEADER.size or start + length + _FOOTER_SIZE > size:
                raise RunError(
                    f"{path} is truncated, or not an uncompressed TFRecord file: "
                    f"the record at byte {at} runs past its end"
                )
            payload = file.read(length)
            file.read(_FOOTER_SIZE)
            try:
                image, label = _parse_example(payload)
            except ValueError as fault:
                raise RunError(f"{path}: bad record at byte {at}: {fault}") from fault
            yield StoredImage(name, start + payload.index(image), len(image)), label


def _parse_example(payload: bytes) -> tuple[bytes, int]:
    try:
        features = {e.key: e.feature for e in _Example.FromString(payload).features.entries}
    except message.DecodeError as fault:
        raise ValueError("it is not a tf.train.Example") from fault
    found = []
    for name, kind in (("image/encoded", "bytes"), ("image/class/label", "int64")):
        feature = features.get(name.encode())
        if feature is None or not getattr(feature, kind).values:
            raise ValueError(f"it has no {kind} feature {name}")
        found.append(getattr(feature, kind).values[0])
    return found[0], found[1]
