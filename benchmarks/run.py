"""Measures, and rewrites the tables and the chart of docs/performance.md.

python benchmarks/run.py [SECTION ...]

All sections take about 90 minutes on two cores, and 16 GB. Nothing else should run meanwhile.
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
    "applications": "steps:applications",
    "layer-types": "steps:layer_types",
    "growth": "steps:growth",
    "prediction": "inference:prediction",
    "head": "inference:head",
    "embedding": "optimizer:embedding",
    "modes": "steps:modes",
    "batches": "steps:batches",
    "no-norms": "steps:without_norms",
    "backends": "steps:backends",
    "against-tensorflow": "steps:against_tensorflow",
    "layer": "layer:table",
    "optimizer": "optimizer:table",
    "xla": "xla_costs:table",
    "learning": "learning:table",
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

    # Both sides get oneDNN, which TensorFlow reads when it is imported.
    os.environ |= {"TF_ENABLE_ONEDNN_OPTS": "1", "TF_CPP_MIN_LOG_LEVEL": "3"}
    os.environ["KERAS_BACKEND"] = "jax" if names == ["xla"] else "tensorflow"
    if names == ["xla"]:
        os.environ["KERAS_FASTNORM_ROUTE"] = "portable"
    os.environ["PYTHONPATH"] = os.pathsep.join(str(_ROOT / d) for d in ("benchmarks", "examples"))
    text = pkgutil.resolve_name(SECTIONS[names[0]])()
    print(text, flush=True)
    page.replace(names[0], text)


if __name__ == "__main__":
    main()
