"""The checked values of the trainers' flags."""

import importlib.util
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from absl import flags

from resnet50.data import choices
from resnet50.data.choices import local_path
from resnet50.flag_table import PRECISIONS
from resnet50.messages import RunError

LossScale = float | Literal["dynamic"] | None


@dataclass(frozen=True)
class Options:
    """None stands for a default that depends on the data or the machine, or for `auto`."""

    data_dir: Path | None
    data_choices: choices.Choices
    model_dir: Path | None
    checkpoint_steps: int
    batch_size: int | None
    memory_limit_mb: int | None
    image_size: int | None
    train_epochs: int | None
    train_steps: int | None
    optimizer: str
    label_smoothing: float
    seed: int
    fastnorm: bool
    precision: str
    loss_scale: LossScale
    persistent: bool | None
    data_format: str
    steps_per_loop: int
    single_l2_loss_op: bool
    enable_xla: bool
    run_eagerly: bool
    distribution_strategy: str
    num_gpus: int | None
    num_packs: int | None
    sync_batchnorm: bool
    log_steps: int
    enable_tensorboard: bool
    profile_steps: range | None
    eval_steps: int | None
    skip_eval: bool
    min_top1: float | None
    min_images_per_second: float | None

    @property
    def cudnn_arguments(self) -> dict[str, Any]:
        """cuDNN's arguments for `setup` and the callback. Empty unless the flag is given."""
        return {} if self.persistent is None else {"persistent": self.persistent}


def from_flags(given: flags.FlagValues) -> Options:
    """Collects the parsed flags, and refuses values that absl cannot judge one by one."""
    options = Options(
        data_dir=None if given.use_synthetic_data else local_path("data_dir", given.data_dir),
        data_choices=choices.from_flags(given),
        model_dir=local_path("model_dir", given.model_dir),
        checkpoint_steps=given.checkpoint_steps,
        batch_size=_batch_size(given.batch_size),
        memory_limit_mb=given.memory_limit_mb,
        image_size=given.image_size,
        train_epochs=given.train_epochs,
        train_steps=given.train_steps,
        optimizer=given.optimizer,
        label_smoothing=given.label_smoothing,
        seed=given.seed,
        fastnorm=given.fastnorm,
        precision=PRECISIONS[given.dtype],
        loss_scale=_loss_scale(given.loss_scale),
        persistent=given.batchnorm_spatial_persistent,
        data_format=given.data_format,
        steps_per_loop=given.steps_per_loop,
        single_l2_loss_op=given.single_l2_loss_op,
        enable_xla=given.enable_xla,
        run_eagerly=given.run_eagerly,
        distribution_strategy=given.distribution_strategy,
        num_gpus=given.num_gpus,
        num_packs=given.num_packs,
        sync_batchnorm=given.sync_batchnorm,
        log_steps=given.log_steps,
        enable_tensorboard=given.enable_tensorboard,
        profile_steps=_profile_steps(given.profile_steps),
        eval_steps=given.eval_steps,
        skip_eval=given.skip_eval,
        min_top1=given.min_top1,
        min_images_per_second=given.min_images_per_second,
    )
    if given.validation_dir and not given.data_dir:
        raise RunError("--validation_dir needs --data_dir")
    _check_ranges(options)
    _check_combinations(options)
    if options.enable_tensorboard and not importlib.util.find_spec("tensorboard"):
        raise RunError("--enable_tensorboard needs TensorBoard: pip install tensorboard")
    return options


def _check_ranges(options: Options) -> None:
    # absl's own bounds let NaN through.
    for name in ("label_smoothing", "min_top1"):
        value = getattr(options, name)
        if value is not None and not 0 <= value <= 1:
            raise RunError(f"--{name} must be from 0 to 1, not {value}")
    speed = options.min_images_per_second
    if speed is not None and not speed >= 0:
        raise RunError(f"--min_images_per_second must be 0 or more, not {speed}")


def _check_combinations(options: Options) -> None:
    distributed = options.distribution_strategy != "off"
    if options.enable_xla and options.run_eagerly:
        raise RunError("--enable_xla and --run_eagerly exclude each other")
    if options.enable_xla and distributed:
        raise RunError("--enable_xla needs --distribution_strategy=off")
    if not distributed and (options.num_gpus or 0) > 1:
        raise RunError(f"--num_gpus={options.num_gpus} needs --distribution_strategy=mirrored")
    if options.min_top1 is not None and options.skip_eval:
        raise RunError("--min_top1 and --skip_eval exclude each other")
    if options.eval_steps is not None and options.skip_eval:
        raise RunError("--eval_steps and --skip_eval exclude each other")
    if options.memory_limit_mb is not None and options.batch_size is not None:
        raise RunError("--memory_limit_mb needs --batch_size=auto")
    if options.single_l2_loss_op and options.optimizer == "adamw":
        raise RunError("--single_l2_loss_op does not go with adamw, which has no L2 term")


def _batch_size(text: str) -> int | None:
    if text == "auto":
        return None
    if not text.isdecimal() or int(text) < 1:
        raise RunError(f"--batch_size={text}: expected 'auto' or a positive whole number")
    return int(text)


def _profile_steps(text: str | None) -> range | None:
    if text is None:
        return None
    match = re.fullmatch(r"(\d+), ?(\d+)", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise RunError(f"--profile_steps must be FIRST,LAST, counted from 1, not {text!r}")
    return range(int(match[1]), int(match[2]) + 1)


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
