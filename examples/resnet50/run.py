"""Everything around a training loop: what it is given, and what is made of its result."""

from collections.abc import Callable
from pathlib import Path

import keras
import tensorflow as tf

from resnet50 import recipe, summary
from resnet50.data import Source
from resnet50.data.pipeline import Pipeline
from resnet50.messages import RunError, warn
from resnet50.model import build_resnet50
from resnet50.options import Options
from resnet50.progress import NonFiniteLossError, Progress


class Run:
    """Sets the process up, then holds a trainer's data, model, stock optimizer and progress."""

    def __init__(self, options: Options, source: Source) -> None:
        self.options = options
        self.source = source
        self.image_size = options.image_size or source.default_image_size
        self.data = Pipeline(source, self.image_size, options.batch_size, options.seed)
        self.total_steps = recipe.count_steps(
            len(source.train.labels),
            options.batch_size,
            options.train_epochs,
            options.train_steps,
            default_epochs=1 if source.layout == "synthetic" else recipe.FULL_EPOCHS,
        )
        self.device = "GPU" if tf.config.list_physical_devices("GPU") else "CPU"
        self.precision = _set_up(options, self.device)
        self.loss_scale = options.loss_scale
        if self.loss_scale is None and self.precision == "mixed_float16":
            self.loss_scale = "dynamic"
        self._announce()

        keras.utils.set_random_seed(options.seed)
        self.model = build_resnet50(source.num_classes, self.image_size, fastnorm=options.fastnorm)
        self.optimizer = recipe.build_optimizer(
            options.batch_size, self.total_steps, self.loss_scale
        )
        self.progress = Progress(self.total_steps, options.batch_size, options.log_steps)

    def execute(self, train: Callable[["Run"], float | None], model_dir: Path) -> None:
        """Calls the trainer and writes summary.json, also for a run that diverged."""
        try:
            top1 = train(self)
        except NonFiniteLossError:
            summary.write(model_dir, self._summary("non-finite loss", top1=None))
            raise
        except tf.errors.ResourceExhaustedError as fault:
            raise RunError("out of memory; lower --batch_size or --image_size") from fault
        except tf.errors.OpError:
            # tf.data wraps the pipeline's own error in a traceback; raise it again, bare.
            self.data.check_readable()
            raise

        if self.data.skipped:
            warn(f"unreadable images skipped: {self.data.skipped}")
        if top1 is not None:
            print(f"Validation top-1: {top1:.4f}")
        print(f"Wrote {summary.write(model_dir, self._summary('completed', top1))}")

    def _announce(self) -> None:
        options = self.options
        library = "keras_fastnorm" if options.fastnorm else "stock Keras"
        print(f"Data: {self.source.describe()}")
        print(f"Model: ResNet-50 at {self.image_size} px, {library}, {self.precision}", end="")
        print(f" on the {self.device}")
        print(f"Steps: {self.total_steps} of {options.batch_size} images", flush=True)

    def _summary(self, status: str, top1: float | None) -> dict[str, object]:
        return {
            "status": status,
            "steps": self.progress.steps,
            "loss": self.progress.loss,
            "top1": top1,
            "images_per_second": self.progress.images_per_second,
            "warmup_steps": self.progress.warmup_steps,
            "peak_memory_mb": summary.peak_memory_mb(),
            "skipped_images": self.data.skipped,
            "data": self.source.layout,
            "num_classes": self.source.num_classes,
            "image_size": self.image_size,
            "batch_size": self.options.batch_size,
            "device": self.device,
            "precision": self.precision,
            "loss_scale": self.loss_scale,
            "fastnorm": self.options.fastnorm,
            "enable_xla": self.options.enable_xla,
            "run_eagerly": self.options.run_eagerly,
            "seed": self.options.seed,
        }


def _set_up(options: Options, device: str) -> str:
    """Sets Keras' global dtype policy, which the model is then built in, and returns its name."""
    # The model and the pipeline are channels-last whatever the user's keras.json says.
    keras.config.set_image_data_format("channels_last")
    if options.fastnorm:
        import keras_fastnorm

        # cuDNN's persistent mode is on by default. It affects only GPUs.
        record = keras_fastnorm.setup(precision=options.precision, persistent=options.persistent)
        return str(record.precision)

    precision = options.precision
    if precision == "auto":
        precision = "mixed_float16" if device == "GPU" else "float32"
    keras.config.set_dtype_policy(precision)
    return precision
