"""Measures, and rewrites the tables and the chart of docs/performance.md and the README.

python benchmarks/run.py [SECTION ...]

All sections take about two hours on two cores, and 20 GB. Nothing else should run meanwhile.
"""

import argparse
import os
import pkgutil
import subprocess
import sys
from pathlib import Path

import page

_ROOT = Path(__file__).resolve().parents[1]
# Each gives its part of the page.
SECTIONS = {
    "machine": "steps:machine",
    "training": "steps:training",
    "peers": "steps:peers",
    "batches": "steps:batches",
    "modes": "steps:modes",
    "bfloat16": "bfloat16:table",
    "prediction": "inference:prediction",
    "serving": "serving:speed",
    "latency": "serving:latency",
    "head": "inference:head",
    "backends": "steps:backends",
    "transformers": "language:steps",
    "tokens": "language:memory",
    "hub": "language:hub",
    "recurrent": "recurrent:steps",
    "lengths": "recurrent:lengths",
    "small": "recurrent:small",
    "estimates": "estimates:table",
    "product": "products:rivals",
    "shapes": "shapes:sweep",
    "threads": "threads:shares",
    "subclassed": "capture:subclassed",
    "depth": "capture:depth",
    "xla": "xla_costs:table",
    "host-work": "host_work:table",
    "layer": "layer:table",
    "optimizer": "optimizer:table",
    "embedding": "optimizer:embedding",
    "learning": "learning:table",
    "input": "input_pipeline:table",
    "headline": "headline:table",  # the README's
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    names = parser.parse_args().sections or list(SECTIONS)
    if unknown := sorted(set(names) - set(SECTIONS)):
        parser.error(f"expected sections among {', '.join(SECTIONS)}, received {unknown[0]}")
    if len(names) > 1:  # a process each, since some choose a backend
        statuses = [subprocess.run([sys.executable, __file__, name]).returncode for name in names]
        sys.exit(any(statuses))

    # TensorFlow reads these when it is imported. `settings` gives contenders their own.
    os.environ |= {"TF_ENABLE_ONEDNN_OPTS": "1", "TF_CPP_MIN_LOG_LEVEL": "3"}
    backends = {"xla": "jax", "product": "torch", "threads": "torch"}
    os.environ["KERAS_BACKEND"] = backends.get(names[0], "tensorflow")
    if names == ["xla"]:
        os.environ["KERAS_FASTNORM_ROUTE"] = "portable"
    os.environ["PYTHONPATH"] = os.pathsep.join(str(_ROOT / d) for d in ("benchmarks", "examples"))
    sys.path.append(str(_ROOT / "examples"))
    text = pkgutil.resolve_name(SECTIONS[names[0]])()
    print(text, flush=True)
    page.replace(names[0], text, _ROOT / "README.md" if names == ["headline"] else page.PAGE)


if __name__ == "__main__":
    main()
