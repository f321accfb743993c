"""The trainers' flags, and their checked values."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from absl import flags

from resnet50.messages import RunError

_PRECISIONS = {"auto": "auto", "fp32": "float32", "fp16": "mixed_float16", "bf16": "mixed_bfloat16"}

flags.DEFINE_string(
    "data_dir", None, "Class folders, ImageNet TFRecords or IDX files. Without it, synthetic data."
)
flags.DEFINE_bool("use_synthetic_data", False, "Train on synthetic data even with --data_dir.")
flags.DEFINE_string(
    "model_dir", None, "Where summary.json is written. Default: a new temporary folder."
)
flags.DEFINE_integer("batch_size", 32, "Images per step.", lower_bound=1)
flags.DEFINE_integer(
    "image_size",
    None,
    "Side of the model's input. Default: 32 for IDX and synthetic data, otherwise 224.",
    lower_bound=8,
)
flags.DEFINE_integer(
    "train_epochs",
    None,
    "Passes over the training set. Default: 90, or 1 on synthetic data.",
    lower_bound=1,
)
flags.DEFINE_integer(
    "train_steps", None, "Steps to train. With --train_epochs, the shorter wins.", lower_bound=1
)
flags.DEFINE_bool("skip_eval", False, "Do not evaluate after training.")
flags.DEFINE_enum("dtype", "auto", list(_PRECISIONS), "Precision; fp16 and bf16 are mixed.")
flags.DEFINE_string(
    "loss_scale", None, "'dynamic' or a fixed factor. Default: dynamic for fp16, otherwise none."
)
flags.DEFINE_bool(
    "batchnorm_spatial_persistent",
    True,
    "Ask for cuDNN's persistent batch normalization. It affects only GPUs.",
)
flags.DEFINE_bool("enable_xla", False, "Compile the step with XLA. Slower on a CPU.")
flags.DEFINE_bool("run_eagerly", False, "Run the step op by op, without a graph.")
flags.DEFINE_integer("log_steps", 25, "Steps between log lines.", lower_bound=1)
flags.DEFINE_integer(
    "seed", 0, "Seeds the weights, the shuffling and the crops.", 0, upper_bound=2**31 - 1
)
flags.DEFINE_bool("fastnorm", True, "Use keras_fastnorm; --nofastnorm trains on stock Keras.")

LossScale = float | Literal["dynamic"] | None


@dataclass(frozen=True)
class Options:
    """None stands for a default that depends on the data or the machine."""

    data_dir: Path | None
    model_dir: Path | None
    batch_size: int
    image_size: int | None
    train_epochs: int | None
    train_steps: int | None
    skip_eval: bool
    precision: str
    loss_scale: LossScale
    persistent: bool
    enable_xla: bool
    run_eagerly: bool
    log_steps: int
    seed: int
    fastnorm: bool


def from_flags() -> Options:
    """Collects the parsed flags, and refuses values that absl cannot judge one by one."""
    given = flags.FLAGS
    if given.enable_xla and given.run_eagerly:
        raise RunError("--enable_xla and --run_eagerly exclude each other")
    return Options(
        data_dir=None if given.use_synthetic_data else _path("data_dir"),
        model_dir=_path("model_dir"),
        batch_size=given.batch_size,
        image_size=given.image_size,
        train_epochs=given.train_epochs,
        train_steps=given.train_steps,
        skip_eval=given.skip_eval,
        precision=_PRECISIONS[given.dtype],
        loss_scale=_loss_scale(given.loss_scale),
        persistent=given.batchnorm_spatial_persistent,
        enable_xla=given.enable_xla,
        run_eagerly=given.run_eagerly,
        log_steps=given.log_steps,
        seed=given.seed,
        fastnorm=given.fastnorm,
    )


def _path(flag: str) -> Path | None:
    text = flags.FLAGS[flag].value
    # An unset shell variable must not pass for the current folder or for synthetic data.
    if text == "":
        raise RunError(f"--{flag} is empty; give a folder or leave the flag out")
    # Shells leave the tilde of --flag=~/folder alone.
    return None if text is None else Path(os.path.expanduser(text))


def _loss_scale(text: str | None) -> LossScale:
    if text is None:
        return None
    if text == "dynamic":
        return "dynamic"
    try:
        factor = float(text)
    except ValueError:
        factor = math.nan
    if not 0 < factor < math.inf:
        raise RunError(f"--loss_scale must be 'dynamic' or a positive number, not {text!r}")
    return factor
