"""From a data set to batches of float32, mean-subtracted images and their labels."""

import numpy as np
import tensorflow as tf

from resnet50.data.crops import central_crop, random_crop
from resnet50.data.loader import Loader
from resnet50.data.source import Source, Split

CHANNEL_MEANS = (123.68, 116.78, 103.94)
# Up to this size a crop of a twentieth of the area leaves nothing to recognise.
_SMALL_IMAGE = 64
_WHOLE = tf.distribute.InputContext()


class Pipeline:
    """Stored images are decoded and cropped as they are needed; pixel arrays are only resized.

    Each method takes a worker's `shard`, reads only that worker's images, and gives full batches
    of one replica's share of `batch_size`; for validation, of at least two images.
    """

    def __init__(
        self, source: Source, image_size: int, batch_size: int, seed: int, replicas: int = 1
    ) -> None:
        self._image_size = image_size
        self._batch_size = batch_size
        self._seed = seed
        self._class_names = source.class_names
        self._train = Loader(source.train, source.pixel_range)
        self._validation = (
            Loader(source.validation, source.pixel_range) if source.validation else None
        )
        self._loaders = [loader for loader in (self._train, self._validation) if loader]
        held_out = len(source.validation.labels) if source.validation else 0
        # With AVX2, oneDNN takes minutes to evaluate a batch of one image.
        self._validation_size = max(batch_size, 2 * replicas)
        self.validation_steps = -(-held_out // self._validation_size)
        self.check_readable()

    def unreadable(self) -> np.ndarray:
        """For each image of both splits, whether it has proved unreadable so far."""
        return np.concatenate([loader.unreadable() for loader in self._loaders])

    def check_readable(self) -> None:
        """Raises unless each split, and each class in training, has an image that can be read."""
        train = self._train.split
        for label in np.unique(train.labels):
            members = np.flatnonzero(train.labels == label).tolist()
            where = f"of class {self._class_names[label]!r} in {train.origin}"
            self._train.check_any_readable(members, where)
        if self._validation:
            split = self._validation.split
            self._validation.check_any_readable(range(len(split.labels)), f"in {split.origin}")

    def train_batches(
        self, shard: tf.distribute.InputContext = _WHOLE, first_step: int = 0
    ) -> tf.data.Dataset:
        """Endless images and labels, reshuffled each epoch. A batch may span several epochs.

        The seed and the step alone decide a step's images and crops, so neither resuming nor the
        number of replicas changes them. That is why an unreadable image is replaced, not dropped.
        """
        loader = self._train
        labels, pixels = _constants(loader.split)
        min_area = 0.6 if self._image_size <= _SMALL_IMAGE else 0.05

        def read(position: tf.Tensor, index: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            if pixels is not None:
                return self._finish(pixels[index], stored=False), labels[index]
            seed = tf.stack([tf.constant(self._seed, tf.int64), position])
            image, index = tf.numpy_function(
                loader.load_or_replace, [index, seed], [tf.uint8, tf.int64]
            )
            image = random_crop(tf.ensure_shape(image, (None, None, 3)), min_area, seed)
            return self._finish(image, stored=True), labels[tf.ensure_shape(index, ())]

        order = self._order(first_step * self._batch_size)
        return _batch(_own(order, shard).map(read, tf.data.AUTOTUNE), self._batch_size, shard)

    def validation_batches(self, shard: tf.distribute.InputContext = _WHOLE) -> tf.data.Dataset:
        """Every validation image once, with its label and a weight.

        Unreadable images and the padding of the last batch weigh 0. So each replica takes the same
        number of steps, and none waits for another whose shard is longer.
        """
        loader = self._validation
        assert loader, "the source was loaded without validation data"
        labels, pixels = _constants(loader.split)
        last = len(loader.split.labels) - 1

        def read(index: tf.Tensor) -> tuple[tf.Tensor, ...]:
            if pixels is not None:
                image, counts = pixels[tf.minimum(index, last)], index <= last
            else:
                image, counts = tf.numpy_function(
                    loader.load_or_blank, [index], [tf.uint8, tf.bool]
                )
                image = central_crop(tf.ensure_shape(image, (None, None, 3)))
            weight = tf.cast(tf.ensure_shape(counts, ()), tf.float32)
            return self._finish(image, pixels is None), labels[tf.minimum(index, last)], weight

        order = tf.data.Dataset.range(self.validation_steps * self._validation_size)
        return _batch(_own(order, shard).map(read, tf.data.AUTOTUNE), self._validation_size, shard)

    def _order(self, first_position: int) -> tf.data.Dataset:
        """Endless pairs of a position in the run and the index of the image there."""
        count = len(self._train.split.labels)
        first_epoch, seen = divmod(first_position, count)

        def shuffled(epoch: tf.Tensor) -> tf.data.Dataset:
            # Negative, to keep clear of the crops' seeds.
            seed = tf.stack([tf.constant(self._seed, tf.int64), -1 - epoch])
            keys = tf.random.stateless_uniform([count], seed, dtype=tf.float64)
            return tf.data.Dataset.from_tensor_slices(tf.cast(tf.argsort(keys), tf.int64))

        indices = tf.data.Dataset.counter(first_epoch).flat_map(shuffled).skip(seen)
        # If a data set is declared endless, tf.distribute skips its per-step check for the end.
        endless = tf.data.experimental.assert_cardinality(tf.data.INFINITE_CARDINALITY)
        return indices.apply(endless).enumerate(first_position)

    def _finish(self, image: tf.Tensor, stored: bool) -> tf.Tensor:
        size = self._image_size
        image = tf.image.resize(image, (size, size), antialias=stored and size <= _SMALL_IMAGE)
        # Broadcasting also gives a grey image its three channels.
        return image - CHANNEL_MEANS


def _batch(
    images: tf.data.Dataset, size: int, shard: tf.distribute.InputContext
) -> tf.data.Dataset:
    local_replicas = shard.num_replicas_in_sync // shard.num_input_pipelines
    share = shard.get_per_replica_batch_size(size)
    return images.batch(share, drop_remainder=True).prefetch(2 * local_replicas)


def _own(order: tf.data.Dataset, shard: tf.distribute.InputContext) -> tf.data.Dataset:
    return order.shard(shard.num_input_pipelines, shard.input_pipeline_id)


def _constants(split: Split) -> tuple[tf.Tensor, tf.Tensor | None]:
    """The labels as a tensor, and the pixels too unless the images are read from files."""
    pixels = None if isinstance(split.images, list) else tf.constant(split.images)
    return tf.constant(split.labels, tf.int32), pixels
