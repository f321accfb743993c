"""Where a TensorFlow step spends its time, by op.

python benchmarks/profile_ops.py MODEL [--stock] [--work train] [--batch_size 16] [--image_size 224]

MODEL is a name in `keras.applications`, or a function in networks.py.
Ops run one at a time here, so that their times add up to the step's.
"""

import argparse
import collections
import os
import re
from dataclasses import asdict

os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import networks
import tensorflow as tf

from keras_fastnorm.backends import BACKEND
from keras_fastnorm.backends.base import Span
from keras_fastnorm.tools.cli import workloads

_STEPS = 2


def op_milliseconds(spans: list[Span]) -> dict[str, float]:
    totals: dict[str, float] = collections.defaultdict(float)
    for path, seconds in spans:
        name, _, kind = path.rpartition(":")
        kernel = re.sub(r".*/|_\d+$", "", name)  # our general op is named after it
        totals[f"FastNorm {kernel}" if kind == "FastNormCall" else kind] += 1e3 * seconds / _STEPS
    return totals


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--stock", action="store_true")
    parser.add_argument("--work", choices=("train", "predict"), default="train")
    parser.add_argument("--batch_size", type=int, default=16)
    parser.add_argument("--image_size", type=int)
    options = parser.parse_args()
    tf.config.threading.set_inter_op_parallelism_threads(1)
    workload = workloads.Workload(
        options.model, options.batch_size, options.image_size, work=options.work
    )
    if hasattr(networks, options.model):
        step = networks.own_step(not options.stock, **asdict(workload))
    else:
        step = workloads.make_step(not options.stock, **asdict(workload.checked()))
    step(), step()
    totals = op_milliseconds(BACKEND.profiler.run(lambda: [step() for _ in range(_STEPS)]))
    print(f"{sum(totals.values()):8.1f} ms in all")
    for name in sorted(totals, key=totals.__getitem__, reverse=True)[:15]:
        print(f"{totals[name]:8.1f} ms {totals[name] / sum(totals.values()):4.0%}  {name}")


if __name__ == "__main__":
    main()
