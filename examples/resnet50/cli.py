"""Parses the command line, loads the data and starts a trainer.

Flags and data are checked before TensorFlow is imported, so that help and errors come at once.
"""

from __future__ import annotations

import contextlib
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from absl import app, flags

from resnet50 import data, flag_table, folder, messages, options, tf_config

if TYPE_CHECKING:
    from resnet50.outcome import Trainer


def main(train: Trainer) -> None:
    """Runs `train` as the command line asks, and exits."""
    # This makes --help list the shared flags as the script's own.
    for flag in flags.FLAGS.get_flags_for_module(flag_table):
        flags.FLAGS.register_key_flag_for_module(sys.argv[0], flag)
    try:
        app.run(lambda _: _start(train), flags_parser=_parse)
    except (messages.RunError, flags.Error) as fault:
        messages.error(str(fault))
        sys.exit(1)
    except messages.Stopped as stop:
        messages.warn(str(stop))
        sys.exit(stop.exit_status)
    except KeyboardInterrupt:
        messages.error("interrupted")
        sys.exit(130)


def _parse(argv: list[str]) -> list[str]:
    rest = flags.FLAGS(argv)
    if len(rest) > 1:
        raise messages.RunError(f"unexpected argument {rest[1]!r}; flags look like --name=value")
    return rest


def _start(train: Trainer) -> None:
    chosen = options.from_flags(flags.FLAGS)
    task = tf_config.read(chosen.distribution_strategy)
    source = data.load(chosen.data_dir, chosen.data_choices, with_validation=not chosen.skip_eval)

    # TensorFlow reads these on import. oneDNN is off by default on some CPUs that it speeds up. It
    # stays off for a batch of one image per worker, which would take it minutes.
    if chosen.batch_size is None or chosen.batch_size > task.workers:
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ["KERAS_BACKEND"] = "tensorflow"
    with _model_dir(chosen.model_dir, task) as model_dir:
        from resnet50.launch import launch

        launch(train, chosen, source, task, model_dir)


def _model_dir(given: Path | None, task: tf_config.Task) -> contextlib.AbstractContextManager[Path]:
    # The other workers only read the chief's folder.
    return contextlib.nullcontext(given) if given and task.rank else folder.claimed(given)
