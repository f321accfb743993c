"""The command line's arguments."""

import argparse
import sys
from collections.abc import Sequence

from keras_fastnorm.ops import kernels
from keras_fastnorm.tools.cli import all_modes, bench, doctor
from keras_fastnorm.tools.cli.contenders import ContenderFailed
from keras_fastnorm.tools.cli.workloads import MODES, PRECISIONS, Workload, default_mode
from keras_fastnorm.tools.timing.live import WORKS


def positive(text: str) -> int:
    if not text.isdigit() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a positive whole number, received {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m keras_fastnorm", allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("doctor", help="what is active here, and what to change")
    timing = commands.add_parser(
        "bench", help="stock against fused, on one model", allow_abbrev=False
    )
    add = timing.add_argument
    add("--model", default="ResNet50", help="a keras.applications name, or a .keras file")
    add(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="MODULE",
        help="a module or a .py file that defines the file's custom layers; may be repeated",
    )
    add("--work", choices=WORKS, default="train", help="the step to time")
    add("--batch_size", type=positive, default=16)
    add("--image_size", type=positive, help="default: the file's own, or else 224")
    add("--mode", choices=(*MODES, "all"), help="default: the one that Keras would choose")
    add("--precision", choices=PRECISIONS, default="float32", help="for both sides")
    add("--rounds", type=positive, default=7, help="pairs of timings")
    add("--json", action="store_true", help="print one JSON object instead of a table")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        kernels.forced()
        if options.command == "doctor":
            return doctor.run()
        mode = options.mode or default_mode()
        sizes, more = (options.batch_size, options.image_size), (options.work, options.imports)
        workload = Workload(options.model, *sizes, mode, options.precision, *more)
        return (all_modes if mode == "all" else bench).run(workload, options.rounds, options.json)
    except (ValueError, ContenderFailed) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
