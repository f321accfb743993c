"""The trainers' input: its JPEG rate against the model's, and its memory on ten times the images.

The JPEGs are generated, with about ImageNet's mean dimensions and file size. They are read from the
page cache, so the rate is that of decoding, cropping and resizing, not of a disk.
"""

import io
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import networks
import numpy as np
import page
import tensorflow as tf
from PIL import Image
from resnet50 import data
from resnet50.data.pipeline import Pipeline

from keras_fastnorm.tools.batch_size import memory

_CLASSES = 10
_WIDTH, _HEIGHT = 500, 375
_DIFFERENT_JPEGS = 50
_IMAGES, _BATCH = 320, 16


def draw_jpeg(random: np.random.Generator) -> bytes:
    """Smooth colour, with enough grain to compress no better than a photograph."""
    coarse = Image.fromarray(random.integers(0, 256, (12, 16, 3), np.uint8))
    smooth = np.asarray(coarse.resize((_WIDTH, _HEIGHT), Image.Resampling.BICUBIC))
    pixels = smooth + random.normal(0, 17, (_HEIGHT, _WIDTH, 1))
    buffer = io.BytesIO()
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(buffer, "JPEG", quality=90)
    return buffer.getvalue()


def write_folders(root: Path, jpegs: list[bytes], count: int) -> None:
    for index in range(count):
        path = root / "train" / str(index % _CLASSES) / f"{index}.JPEG"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(jpegs[index % len(jpegs)])


def write_records(root: Path, jpegs: list[bytes], count: int) -> None:
    with tf.io.TFRecordWriter(str(root / "train-00000-of-00001")) as writer:
        for index in range(count):
            example = tf.train.Example()
            features = example.features.feature
            features["image/encoded"].bytes_list.value.append(jpegs[index % len(jpegs)])
            features["image/class/label"].int64_list.value.append(index % _CLASSES + 1)
            writer.write(example.SerializeToString())


def batches(root: Path) -> tf.data.Dataset:
    return Pipeline(data.load(root, with_validation=False), 224, _BATCH, seed=0).train_batches()


def read(dataset: tf.data.Dataset, images: int) -> None:
    for _ in dataset.take(images // _BATCH):
        pass


def peak_after_an_epoch(root: Path, images: int) -> float:
    read(batches(root), images)
    return memory.peak_mb()


def seconds(work: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def rates(root: Path, step: Callable[[], object]) -> list[str]:
    dataset = batches(root)
    read(dataset, 2 * _BATCH)
    # The two take turns, so that a drift in the machine's speed touches both. Each round starts
    # a new iterator, so that nothing is decoded ahead during the model's turn.
    rounds = [(_IMAGES / seconds(read, dataset, _IMAGES), _BATCH / seconds(step)) for _ in range(3)]
    return [f"{statistics.median(own):.0f}" for own in zip(*rounds, strict=True)]


def peak(root: Path, images: int) -> str:
    # A process's peak never falls, so each size gets a new process.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return f"{pool.submit(peak_after_an_epoch, root, images).result():,.0f}"


def table() -> str:
    random, rows = np.random.default_rng(0), []
    jpegs = [draw_jpeg(random) for _ in range(_DIFFERENT_JPEGS)]
    step = networks.own_step(True, model="example", batch_size=_BATCH)
    step(), step()
    for layout, write in (("Class folders", write_folders), ("TFRecords", write_records)):
        with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
            roots = {Path(small): _IMAGES, Path(large): 10 * _IMAGES}
            for root, count in roots.items():
                write(root, jpegs, count)
            rows.append(
                [layout, *rates(Path(small), step), ", ".join(map(peak, roots, roots.values()))]
            )
    header = ["layout", "decoded, images/s", "consumed, images/s"]
    return page.table([*header, f"peak MiB after {_IMAGES} and {10 * _IMAGES:,} images"], rows)
