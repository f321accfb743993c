"""Writes tiny data sets in each layout that the trainers read."""

import gzip
import io
import struct
import zlib

import numpy as np
import tensorflow as tf
from PIL import Image

ORANGE = (200, 60, 30)


def encode(kind="PNG", mode="RGB", colour=ORANGE, size=(24, 18), **options):
    image = Image.new("RGB", size, colour).convert(mode, palette=Image.Palette.ADAPTIVE)
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def saved(pixels, kind="PNG", **options):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, kind, **options)
    return buffer.getvalue()


def raw_png(width, height, bits, colour_type, rows):
    """For what Pillow can't write: 16-bit colour, or a huge image without its memory."""
    packer = zlib.compressobj()
    packed = b"".join(packer.compress(b"\0" + row) for row in rows) + packer.flush()
    header = struct.pack(">IIBB3x", width, height, bits, colour_type)
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in (b"IHDR" + header, b"IDAT" + packed, b"IEND")
    )


def write_files(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return root


def write_folders(root, validation="val"):
    names = [f"{split}/{name}/0.png" for split in ("train", validation) for name in ("cat", "dog")]
    return write_files(root, dict.fromkeys(names, encode()))


def write_noise(root):
    """The class folders of the runs in tests/stored. Format 1 did not list the last two."""
    names = [
        f"{split}/{name}/{n}.png" for split in ("train", "val") for name in "ab" for n in "012"
    ]
    random = np.random.RandomState(0)  # its stream never changes
    for name in (*names, "train/a/3.tif", "elsewhere/4.png"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.randint(0, 256, (12, 10, 3), np.uint8)).save(root / name)
    (root / "train/b/linked").symlink_to(root / "elsewhere")
    return root


def idx_bytes(values):
    array = np.asarray(values, np.uint8)
    return struct.pack(f">2xBB{array.ndim}I", 8, array.ndim, *array.shape) + array.tobytes()


def write_idx(root, train=(0, 1, 2, 1), test=(2, 0), suffix=""):
    """Every pixel of an image is 50 times its label."""
    pack = gzip.compress if suffix == ".gz" else bytes
    files = {}
    for name, labels in (("train", train), ("t10k", test)):
        images = np.multiply.outer(labels, np.full((6, 6), 50))
        files[f"{name}-images-idx3-ubyte{suffix}"] = pack(idx_bytes(images))
        files[f"{name}-labels-idx1-ubyte{suffix}"] = pack(idx_bytes(labels))
    return write_files(root, files)


def example(label, image):
    record = tf.train.Example()
    features = record.features.feature
    features["image/object/bbox/xmin"].float_list.value.append(0.25)
    features["image/encoded"].bytes_list.value.append(image)
    if label is not None:
        features["image/class/label"].int64_list.value.append(label)
    return record.SerializeToString(deterministic=True)  # it is part of some test IDs


def write_shard(path, payloads):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tf.io.TFRecordWriter(str(path)) as writer:
        for payload in payloads:
            writer.write(payload)


def write_records(root, train=(1, 2, 3), validation=(3, 1)):
    for name, labels in (("train", train), ("validation", validation)):
        payloads = [example(label, encode("JPEG")) for label in labels]
        write_shard(root / f"{name}-00000-of-00001", payloads)
    return root
