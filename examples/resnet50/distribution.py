"""The tf.distribute strategy, and the few things that workers tell each other outside a step."""

import signal
from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from resnet50.messages import RunError, warn
from resnet50.options import Options
from resnet50.tf_config import Task

# The size of ResNet-50's gradients, roughly. The strategy needs it before the model exists.
_GRADIENT_BYTES = 4 * 25_600_000


class Cluster:
    """The replicas of a run. Every worker must call its methods in the same order."""

    def __init__(self, strategy: tf.distribute.Strategy, task: Task) -> None:
        self.strategy = strategy
        self.rank, self.workers = task
        self.is_chief = self.rank == 0
        self.replicas: int = strategy.num_replicas_in_sync
        self.local_replicas = self.replicas // self.workers
        self.device = "GPU" if tf.config.get_visible_devices("GPU") else "CPU"
        # Traced, because each eager collective takes a new key that TensorFlow never frees.
        self._sum = tf.function(self._sum_over_replicas, autograph=False)
        self._mean = tf.function(self._mean_over_replicas, autograph=False)

    def describe(self) -> str:
        if self.replicas == 1:
            return f"the {self.device}"
        place = f" (worker {self.rank + 1} of {self.workers})" if self.workers > 1 else ""
        return f"{self.replicas} {self.device} replicas{place}"

    def sum(self, values: ArrayLike) -> np.ndarray:
        """The elementwise sum of every worker's `values`."""
        array = np.asarray(values, np.float64)
        if self.workers == 1:
            return array
        return self._sum(tf.constant(array)).numpy() / self.local_replicas

    def gather(self, value: int) -> list[int]:
        """Every worker's `value`, by rank."""
        slots = np.zeros(self.workers)
        slots[self.rank] = value
        return [round(slot) for slot in self.sum(slots)]

    def wait(self) -> None:
        """Returns once every worker has come this far."""
        self.gather(0)

    def average(self, vectors: Sequence[keras.Variable]) -> None:
        """Sets each replica's copy of these one-dimensional variables to the mean of all."""
        if self.replicas == 1:
            return
        means = self._mean([vector.value for vector in vectors])
        pieces = tf.split(means, [vector.shape[0] for vector in vectors])
        for vector, piece in zip(vectors, pieces, strict=True):
            vector.assign(piece)

    def _sum_over_replicas(self, values: tf.Tensor) -> tf.Tensor:
        return self.strategy.reduce("SUM", self.strategy.run(tf.identity, (values,)), axis=None)

    def _mean_over_replicas(self, vectors: list[tf.Variable]) -> tf.Tensor:
        joined = self.strategy.run(lambda: tf.concat(vectors, 0))
        return self.strategy.reduce("MEAN", joined, axis=None)


def connect(options: Options, task: Task) -> Cluster:
    """Chooses the devices and waits for the other workers. It must precede any TensorFlow op."""
    gpus = tf.config.list_physical_devices("GPU")
    if options.num_gpus is not None:
        if options.num_gpus > len(gpus):
            raise RunError(f"--num_gpus={options.num_gpus}, but TensorFlow sees {len(gpus)} GPUs")
        gpus = gpus[: options.num_gpus]
        tf.config.set_visible_devices(gpus, "GPU")

    if options.distribution_strategy == "multi_worker_mirrored":
        return Cluster(_join_workers(options.num_packs, task), task)
    mirrored = options.distribution_strategy == "mirrored"
    packed = None
    if options.num_packs and mirrored and len(gpus) > 1:
        packed = tf.distribute.NcclAllReduce(options.num_packs)
    elif options.num_packs:
        warn("--num_packs has no effect without several GPUs or several workers")
    if not mirrored:
        return Cluster(tf.distribute.get_strategy(), task)
    devices = tf.config.list_logical_devices("GPU" if gpus else "CPU")
    return Cluster(tf.distribute.MirroredStrategy(devices, packed), task)


def _join_workers(num_packs: int | None, task: Task) -> tf.distribute.Strategy:
    communication = tf.distribute.experimental.CommunicationOptions(
        bytes_per_pack=_GRADIENT_BYTES // num_packs if num_packs else 0
    )
    print(f"Waiting for all {task.workers} workers", flush=True)
    try:
        strategy = tf.distribute.MultiWorkerMirroredStrategy(communication_options=communication)
    except tf.errors.OpError as fault:
        reason = fault.message.splitlines()[0]
        raise RunError(f"cannot join the cluster in TF_CONFIG: {reason}") from fault
    # TensorFlow has just installed a handler that would swallow the signal.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    return strategy
