"""--batch_size=auto."""

import gc
from collections.abc import Callable

import keras
import numpy as np

from resnet50 import recipe
from resnet50.distribution import Cluster
from resnet50.messages import RunError
from resnet50.options import LossScale, Options
from resnet50.training_model import TrainingModel

# The learning rate grows with the batch, and beyond this size that rule stops working.
_LARGEST = 8192


def search(
    build_network: Callable[[], keras.Model],
    options: Options,
    loss_scale: LossScale,
    cluster: Cluster,
    images: int,
) -> int:
    """The largest batch that fits on every worker, splits evenly and is at most the data set."""
    import keras_fastnorm as fastnorm

    print("Searching for the batch size", flush=True)
    # A spare model, outside the strategy: the search runs on a single device.
    model = TrainingModel(build_network(), options)
    optimizer = recipe.build_optimizer(1, 1, loss_scale, options.optimizer)
    if options.fastnorm:  # As both trainers do.
        fastnorm.convert(model)
        fastnorm.FusedOptimizer(optimizer)
    model.compile(
        optimizer,
        loss=recipe.cross_entropy(options.label_smoothing),
        jit_compile=options.enable_xla,
        run_eagerly=options.run_eagerly,
        auto_scale_loss=False,
    )
    x = np.random.default_rng(0).standard_normal((2, *model.input_shape[1:]), np.float32)
    # Replicas on one CPU draw on the same memory; each GPU has its own.
    sharing = cluster.local_replicas if cluster.device == "CPU" else 1
    cap = max(1, min(images, _LARGEST) // cluster.replicas) * sharing
    try:
        fits = fastnorm.find_batch_size(
            model,
            x,
            np.arange(2, dtype=np.int32),
            memory_limit_mb=options.memory_limit_mb,
            max_batch_size=cap,
        )
    except MemoryError as fault:
        cluster.gather(0)  # The other workers are waiting for an answer.
        raise RunError(f"--batch_size=auto: {fault}") from fault
    per_replica = min(cluster.gather(fits // sharing))
    if per_replica == 0:
        raise RunError("--batch_size=auto: one image per replica does not fit on every worker")
    del model, optimizer
    gc.collect()
    return per_replica * cluster.replicas
