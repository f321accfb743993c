"""The way from a command line to a trainer.

Flags and data are checked before TensorFlow is imported, so that help and errors come at once.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from absl import app, flags

from resnet50 import data, messages, options, summary

if TYPE_CHECKING:
    from resnet50.run import Run

    # Trains the run's model, and returns its top-1 accuracy unless evaluation is skipped.
    Trainer = Callable[[Run], float | None]


def main(train: Trainer) -> None:
    """Runs `train` as the command line asks, and exits."""
    # This makes --help list the shared flags as the script's own.
    for flag in flags.FLAGS.get_flags_for_module(options):
        flags.FLAGS.register_key_flag_for_module(sys.argv[0], flag)
    try:
        app.run(lambda _: _start(train), flags_parser=_parse)
    except (messages.RunError, flags.Error) as fault:
        messages.error(str(fault))
        sys.exit(1)
    except KeyboardInterrupt:
        messages.error("interrupted")
        sys.exit(130)


def _parse(argv: list[str]) -> list[str]:
    rest = flags.FLAGS(argv)
    if len(rest) > 1:
        raise messages.RunError(f"unexpected argument {rest[1]!r}; flags look like --name=value")
    return rest


def _start(train: Trainer) -> None:
    chosen = options.from_flags()
    source = data.load(chosen.data_dir, with_validation=not chosen.skip_eval)
    model_dir = summary.prepare_folder(chosen.model_dir)

    # These are read once, on import. oneDNN is off by default on some CPUs that it speeds up.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ["KERAS_BACKEND"] = "tensorflow"
    from resnet50.run import Run

    Run(chosen, source).execute(train, model_dir)
