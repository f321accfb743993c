"""Starts TensorFlow and a run, and turns TensorFlow's errors into one line where it can."""

import os
from pathlib import Path

import tensorflow as tf

from resnet50 import distribution, outcome
from resnet50.data import Source
from resnet50.messages import RunError
from resnet50.options import Options
from resnet50.run import Run
from resnet50.tf_config import Task

# What a collective raises when its peer is gone.
_LOST_PEER = (
    tf.errors.UnavailableError,
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
)


def launch(
    train: outcome.Trainer, options: Options, source: Source, task: Task, model_dir: Path
) -> None:
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL") != "0":
        # Otherwise tf.distribute logs each all-reduce that it traces.
        tf.get_logger().setLevel("WARNING")
    run = None
    try:
        run = Run(options, source, distribution.connect(options, task), model_dir)
        outcome.execute(run, train)
    except tf.errors.ResourceExhaustedError as fault:
        raise RunError("out of memory; lower --batch_size or --image_size") from fault
    except tf.errors.OpError as fault:
        if run:
            # tf.data wraps the pipeline's own error in a traceback; raise it again, bare.
            run.data.check_readable()
        if options.data_format == "channels_first" and "only supports NHWC" in fault.message:
            raise RunError(
                "--data_format=channels_first has no kernel here; use channels_last, or oneDNN "
                "with TF_ENABLE_ONEDNN_OPTS=1"
            ) from fault
        if task.workers > 1 and isinstance(fault, _LOST_PEER):
            raise RunError(
                "lost contact with another worker; start them all again to resume"
            ) from fault
        raise
