"""Where a TensorFlow training step spends its time, by op.

python benchmarks/profile_ops.py MODEL [--stock] [--batch_size 16] [--image_size 224]

MODEL is a name in `keras.applications`, or a function in networks.py.
Ops run one at a time here, so that their times add up to the step's.
"""

import argparse
import collections
import os
import re
import tempfile
from pathlib import Path

os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import networks
import tensorflow as tf
from tensorflow.tsl.profiler.protobuf import xplane_pb2

from keras_fastnorm.cli import workloads

_STEPS = 2


def op_milliseconds(trace: bytes) -> collections.Counter[str]:
    totals: collections.Counter[str] = collections.Counter()
    for plane in xplane_pb2.XSpace.FromString(trace).planes:
        for event in (event for line in plane.lines for event in line.events):
            match = re.fullmatch(r"([\w/.^-]+):(\w+)", plane.event_metadata[event.metadata_id].name)
            if not match or match[2].endswith("PartitionedCall"):
                continue
            kernel = re.sub(r".*/|_\d+$", "", match[1])  # our general op is named after it
            totals[f"FastNorm {kernel}" if match[2] == "FastNormCall" else match[2]] += (
                event.duration_ps / 1e9 / _STEPS
            )
    return totals


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--stock", action="store_true")
    parser.add_argument("--batch_size", type=int, default=16)
    parser.add_argument("--image_size", type=int, default=224)
    options = parser.parse_args()
    tf.config.threading.set_inter_op_parallelism_threads(1)
    if hasattr(networks, options.model):
        step = networks.own_step(not options.stock, options.model, options.batch_size)
    else:
        workload = workloads.Workload(options.model, options.batch_size, options.image_size)
        step = workloads.make_step(**workload.checked().contender(not options.stock).arguments)
    step(), step()
    with tempfile.TemporaryDirectory() as folder:
        with tf.profiler.experimental.Profile(
            folder, tf.profiler.experimental.ProfilerOptions(3, 0)
        ):
            for _ in range(_STEPS):
                step()
        totals = op_milliseconds(next(Path(folder).rglob("*.xplane.pb")).read_bytes())
    print(f"{totals.total():8.1f} ms in all")
    for name, ms in totals.most_common(15):
        print(f"{ms:8.1f} ms {ms / totals.total():4.0%}  {name}")


if __name__ == "__main__":
    main()
