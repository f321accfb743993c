"""From a data set to batches of float32, mean-subtracted images and their labels."""

import threading

import numpy as np
import tensorflow as tf

from resnet50.data.decoding import UnreadableImageError, decode
from resnet50.data.source import Source, Split, StoredImage
from resnet50.messages import RunError, warn

_CHANNEL_MEANS = (123.68, 116.78, 103.94)
_CENTRAL_FRACTION = 224 / 256
# Up to this size a crop of a twentieth of the area leaves nothing to recognise.
_SMALL_IMAGE = 64


class Pipeline:
    """Stored images are decoded and cropped as they are needed; pixel arrays are only resized."""

    def __init__(self, source: Source, image_size: int, batch_size: int, seed: int) -> None:
        self._image_size = image_size
        self._batch_size = batch_size
        self._seed = seed
        self._train = _Loader(source.train)
        self._validation = _Loader(source.validation) if source.validation else None
        self._loaders = [loader for loader in (self._train, self._validation) if loader]
        self.check_readable()

    @property
    def skipped(self) -> int:
        """How many different images have proved unreadable so far."""
        return sum(len(loader.unreadable) for loader in self._loaders)

    def check_readable(self) -> None:
        """Raises unless each split has an image that can be read."""
        for loader in self._loaders:
            any(loader.load(index).size for index in range(len(loader.split.labels)))

    def train_batches(self) -> tf.data.Dataset:
        """Endless full batches, reshuffled each epoch. A batch may span two epochs, or several."""
        count = len(self._train.split.labels)
        order = tf.data.Dataset.range(count).shuffle(count, seed=self._seed).repeat()
        return self._batches(self._train, order, training=True)

    def validation_batches(self) -> tf.data.Dataset:
        """Every readable validation image once; the last batch may be short."""
        assert self._validation, "the source was loaded without validation data"
        order = tf.data.Dataset.range(len(self._validation.split.labels))
        return self._batches(self._validation, order, training=False)

    def _batches(
        self, loader: "_Loader", order: tf.data.Dataset, training: bool
    ) -> tf.data.Dataset:
        labels = tf.constant(loader.split.labels, tf.int32)
        stored = isinstance(loader.split.images, list)
        pixels = None if stored else tf.constant(loader.split.images)

        def read(draw: tf.Tensor, index: tf.Tensor) -> tuple[tf.Tensor, ...]:
            if pixels is not None:
                return draw, pixels[index], labels[index]
            image = tf.numpy_function(loader.load, [index], tf.uint8)
            return draw, tf.ensure_shape(image, (None, None, 3)), labels[index]

        def prepare(draw: tf.Tensor, image: tf.Tensor, label: tf.Tensor) -> tuple[tf.Tensor, ...]:
            if stored:
                image = self._random_crop(image, draw) if training else _central_crop(image)
            size = self._image_size
            image = tf.image.resize(image, (size, size), antialias=stored and size <= _SMALL_IMAGE)
            # Broadcasting also gives a grey image its three channels.
            return image - _CHANNEL_MEANS, label

        return (
            order.enumerate()
            .map(read, num_parallel_calls=tf.data.AUTOTUNE)
            .filter(lambda draw, image, label: tf.size(image) > 0)
            .map(prepare, num_parallel_calls=tf.data.AUTOTUNE)
            .batch(self._batch_size, drop_remainder=training)
            .prefetch(2)
        )

    def _random_crop(self, image: tf.Tensor, draw: tf.Tensor) -> tf.Tensor:
        # Seeding by the position in the stream makes the crops independent of thread timing.
        seeds = tf.random.split(tf.stack([tf.constant(self._seed, tf.int64), draw]))
        begin, size, _ = tf.image.stateless_sample_distorted_bounding_box(
            tf.shape(image),
            bounding_boxes=tf.zeros((1, 0, 4)),
            seed=seeds[0],
            min_object_covered=0.0,
            aspect_ratio_range=(3 / 4, 4 / 3),
            area_range=(0.6 if self._image_size <= _SMALL_IMAGE else 0.05, 1.0),
            use_image_if_no_bounding_boxes=True,
        )
        crop = tf.ensure_shape(tf.slice(image, begin, size), (None, None, 3))
        return tf.image.stateless_random_flip_left_right(crop, seeds[1])


def _central_crop(image: tf.Tensor) -> tf.Tensor:
    """The square that scaling the short side to 256 and keeping the central 224 would show."""
    shape = tf.shape(image)[:2]
    short_side = tf.cast(tf.reduce_min(shape), tf.float32)
    side = tf.cast(tf.round(short_side * _CENTRAL_FRACTION), tf.int32)
    top, left = tf.unstack((shape - side) // 2)
    return image[top : top + side, left : left + side]


class _Loader:
    """Reads a split's images in Python, since a graph could not name a bad one and carry on."""

    def __init__(self, split: Split) -> None:
        self.split = split
        self.unreadable: set[int] = set()
        self._lock = threading.Lock()

    def load(self, index: int) -> np.ndarray:
        """An image's pixels, or none if it is unreadable. Raises once all have proved so."""
        index = int(index)
        image = self.split.images[index]
        if not isinstance(image, StoredImage):
            return image
        if index not in self.unreadable:
            try:
                return decode(image.read())
            except UnreadableImageError as fault:
                self._skip(index, f"{image}: {fault}")
            except OSError as fault:
                self._skip(index, f"{image}: {fault.strerror}")
        if len(self.unreadable) == len(self.split.labels):
            raise RunError(f"none of the images in {self.split.origin} can be read")
        return np.zeros((0, 0, 3), np.uint8)

    def _skip(self, index: int, reason: str) -> None:
        with self._lock:
            if index not in self.unreadable:
                self.unreadable.add(index)
                warn(f"skipping {reason}")
