"""The trainers' input: its JPEG rate against the model's, and its memory on ten times the images.

python benchmarks/input_pipeline.py [--images 1000] [--rounds 3]

The JPEGs are generated, with about ImageNet's mean dimensions and file size. They are read from the
page cache, so the rate is that of decoding, cropping and resizing, not of a disk. Needs Pillow.
"""

import argparse
import io
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

# As the trainers set them, before TensorFlow is imported.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))

import numpy as np
import tensorflow as tf
from PIL import Image
from resnet50 import data, recipe, summary
from resnet50.data.pipeline import Pipeline
from resnet50.model import build_resnet50
from resnet50.options import LossScale

import keras_fastnorm as fastnorm

_CLASSES = 10
_WIDTH, _HEIGHT = 500, 375
_DIFFERENT_JPEGS = 50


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


def batches(root: Path, image_size: int, batch_size: int) -> tf.data.Dataset:
    source = data.load(root, with_validation=False)
    return Pipeline(source, image_size, batch_size, seed=0).train_batches()


def read(dataset: tf.data.Dataset, steps: int) -> None:
    for _ in dataset.take(steps):
        pass


def peak_after_an_epoch(root: Path, count: int, image_size: int, batch_size: int) -> float:
    read(batches(root, image_size, batch_size), -(-count // batch_size))
    return summary.peak_memory_mb()


def training_step(image_size: int, batch_size: int) -> Callable[[], object]:
    """A warmed-up step of the fused model, on a batch that is already in memory."""
    precision = fastnorm.setup().precision
    model = build_resnet50(1000, image_size, fastnorm=True)
    loss_scale: LossScale = "dynamic" if precision == "mixed_float16" else None
    optimizer = fastnorm.FusedOptimizer(recipe.build_optimizer(batch_size, 1000, loss_scale))
    model.compile(optimizer, loss=recipe.cross_entropy(0.0), jit_compile=False)
    images = tf.random.normal((batch_size, image_size, image_size, 3))
    labels = tf.range(batch_size) % 1000
    for _ in range(2):
        model.train_on_batch(images, labels)
    return lambda: model.train_on_batch(images, labels)


def seconds(work: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def report_rate(
    root: Path, step: Callable[[], object], arguments: argparse.Namespace, layout: str
) -> None:
    size = arguments.batch_size
    dataset, steps = batches(root, arguments.image_size, size), -(-arguments.images // size)
    read(dataset, 2)
    # The two take turns, so that a drift in the machine's speed touches both. Each round starts
    # a new iterator, so that nothing is decoded ahead during the model's turn.
    rounds = [
        (steps * size / seconds(read, dataset, steps), size / seconds(step))
        for _ in range(arguments.rounds)
    ]
    decoded, consumed = map(statistics.median, zip(*rounds, strict=True))
    ratios = [pipeline / model for pipeline, model in rounds]
    print(
        f"{layout}: pipeline {decoded:.0f} images/s, model {consumed:.1f} images/s, ratio "
        f"{statistics.median(ratios):.1f} ({min(ratios):.1f} to {max(ratios):.1f})",
        flush=True,
    )


def report_memory(roots: dict[int, Path], arguments: argparse.Namespace, layout: str) -> None:
    peaks = []
    for count, root in roots.items():
        # A process's peak never falls, so each size gets a new process.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            sizes = count, arguments.image_size, arguments.batch_size
            peak = pool.submit(peak_after_an_epoch, root, *sizes).result()
        peaks.append(f"{peak:.0f} MiB after {count} images")
    print(f"{layout}: peak memory {', '.join(peaks)}", flush=True)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--images", type=positive, default=1000, help="in the smaller set")
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--image_size", type=positive, default=224)
    parser.add_argument("--batch_size", type=positive, default=16)
    arguments = parser.parse_args()
    if arguments.images < _CLASSES:
        parser.error(f"--images must be at least {_CLASSES}")

    random = np.random.default_rng(0)
    jpegs = [draw_jpeg(random) for _ in range(_DIFFERENT_JPEGS)]
    print(
        f"JPEGs of {_WIDTH}x{_HEIGHT} and {statistics.fmean(map(len, jpegs)) / 1000:.0f} kB; "
        f"ResNet-50 at {arguments.image_size} px, batch {arguments.batch_size}",
        flush=True,
    )
    step = training_step(arguments.image_size, arguments.batch_size)
    for layout, write in (("class folders", write_folders), ("TFRecords", write_records)):
        with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
            roots = {arguments.images: Path(small), 10 * arguments.images: Path(large)}
            for count, root in roots.items():
                write(root, jpegs, count)
            report_rate(Path(small), step, arguments, layout)
            report_memory(roots, arguments, layout)


if __name__ == "__main__":
    main()
