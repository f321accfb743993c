"""What a trainer is given: data, model and optimizer, set up and restored as the flags ask."""

import json
import zlib
from pathlib import Path

import keras
import tensorflow as tf

from resnet50 import batch_size, checkpoints, export, recipe
from resnet50.data import Source
from resnet50.data.pipeline import Pipeline
from resnet50.distribution import Cluster
from resnet50.messages import RunError
from resnet50.model import build_resnet50
from resnet50.options import Options
from resnet50.supervisor import Supervisor
from resnet50.training_model import TrainingModel


class Run:
    """Sets the process up, then holds a trainer's data, model, stock optimizer and supervisor."""

    def __init__(self, options: Options, source: Source, cluster: Cluster, model_dir: Path) -> None:
        self.options = options
        self.cluster = cluster
        self.strategy = cluster.strategy
        self.model_dir = model_dir
        self.checkpoint = checkpoints.latest(model_dir)
        self.first_step = self.checkpoint.step if self.checkpoint else 0
        if self.checkpoint is None:
            export.check_absent(model_dir)
        else:
            source = source.for_checksum(self.checkpoint.configuration["data_checksum"])
        self.source = source

        self.image_size = options.image_size or source.default_image_size
        self.precision = _set_up(options, cluster.device)
        self.loss_scale = options.loss_scale
        if self.loss_scale is None and self.precision == "mixed_float16":
            self.loss_scale = "dynamic"
        self.batch_size = options.batch_size or self._automatic_batch_size()
        self.total_steps = recipe.count_steps(
            len(source.train.labels),
            self.batch_size,
            options.train_epochs,
            options.train_steps,
            default_epochs=1 if source.layout == "synthetic" else recipe.FULL_EPOCHS,
        )
        self.configuration = self._configuration()
        self._check()
        self.data = Pipeline(
            source, self.image_size, self.batch_size, options.seed, self.cluster.replicas
        )
        # By default, evaluation sees no more images than training does.
        self.eval_steps = options.eval_steps or max(
            -(-self.total_steps // 10), self.data.validation_steps, options.log_steps
        )
        self._announce()

        keras.utils.set_random_seed(options.seed)
        with self.strategy.scope():
            self.network = self._build_network()
            self.model = TrainingModel(self.network, options)
            self.optimizer = recipe.build_optimizer(
                self.batch_size, self.total_steps, self.loss_scale, options.optimizer
            )
            self.optimizer.build(self.model.trainable_variables)
        self.cross_entropy = recipe.cross_entropy(options.label_smoothing)
        # The optimizer's variables include the loss scale and the count that the schedule reads.
        self.variables = [*self.network.weights, *self.optimizer.variables]
        if self.checkpoint:
            self.checkpoint.restore(self.variables)
        self.supervisor = Supervisor(self)

    def train_batches(self) -> tf.distribute.DistributedDataset:
        """Images and labels from `first_step` on, without end."""
        return self.strategy.distribute_datasets_from_function(
            lambda shard: self.data.train_batches(shard, self.first_step)
        )

    def validation_batches(self) -> tf.distribute.DistributedDataset:
        """Images, labels and weights, for `data.validation_steps` steps."""
        return self.strategy.distribute_datasets_from_function(self.data.validation_batches)

    def _build_network(self) -> keras.Model:
        return build_resnet50(
            self.source.num_classes,
            self.image_size,
            fastnorm=self.options.fastnorm,
            synchronized=self.options.sync_batchnorm,
            data_format=self.options.data_format,
        )

    def _automatic_batch_size(self) -> int:
        # Free memory varies from day to day; a resumed run's batches must not.
        earlier = self.checkpoint.configuration["batch_size"] if self.checkpoint else 0
        self._check_workers_agree(earlier)
        if earlier:
            return int(earlier)
        images = len(self.source.train.labels)
        return batch_size.search(
            self._build_network, self.options, self.loss_scale, self.cluster, images
        )

    def _configuration(self) -> dict[str, object]:
        """What must stay the same for a run to resume."""
        return {
            "data": self.source.layout,
            "num_classes": self.source.num_classes,
            "train_images": len(self.source.train.labels),
            "data_checksum": self.source.train.checksum(),
            # A list, as it comes back from a checkpoint's JSON.
            "pixel_range": list(self.source.pixel_range) if self.source.pixel_range else None,
            "image_size": self.image_size,
            "batch_size": self.batch_size,
            "total_steps": self.total_steps,
            "optimizer": self.options.optimizer,
            "label_smoothing": self.options.label_smoothing,
            "precision": self.precision,
            "loss_scale": self.loss_scale,
            "fastnorm": self.options.fastnorm,
            "sync_batchnorm": self.options.sync_batchnorm,
            "data_format": self.options.data_format,
            "seed": self.options.seed,
        }

    def _check(self) -> None:
        options, validation = self.options, self.source.validation
        # Workers that differed in any of these would wait for each other for ever.
        pace = [options.steps_per_loop, options.checkpoint_steps, options.num_packs]
        pace += [options.eval_steps, options.log_steps]
        evaluated = len(validation.labels) if validation else 0
        self._check_workers_agree([self.configuration, pace, evaluated])
        if self.checkpoint:
            self.checkpoint.check_configuration(self.configuration)
        if self.batch_size % self.cluster.replicas:
            raise RunError(
                f"a batch of {self.batch_size} does not divide among {self.cluster.replicas} "
                "replicas; change --batch_size"
            )

    def _check_workers_agree(self, settings: object) -> None:
        steps = self.cluster.gather(self.first_step)
        if len(set(steps)) > 1:
            raise RunError(
                f"the workers would resume from different steps, {steps}; put --model_dir on a "
                "file system that they share, or copy the chief's to the others"
            )
        if len(set(self.cluster.gather(zlib.crc32(json.dumps(settings).encode())))) > 1:
            raise RunError("the workers differ in their flags, data or precision")

    def _announce(self) -> None:
        library = "keras_fastnorm" if self.options.fastnorm else "stock Keras"
        print(f"Data: {self.source.describe()}")
        print(f"Model: ResNet-50 at {self.image_size} px, {library}, {self.precision}", end="")
        print(f" on {self.cluster.describe()}")
        if self.checkpoint:
            print(f"Resuming from {self.checkpoint.path}")
        print(f"Steps: {self.total_steps} of {self.batch_size} images", flush=True)


def _set_up(options: Options, device: str) -> str:
    """Sets Keras' global dtype policy, which the model is then built in, and returns its name."""
    if options.fastnorm:
        import keras_fastnorm

        record = keras_fastnorm.setup(precision=options.precision, **options.cudnn_arguments)
        return str(record.precision)

    precision = options.precision
    if precision == "auto":
        precision = "mixed_float16" if device == "GPU" else "float32"
    keras.config.set_dtype_policy(precision)
    return precision
