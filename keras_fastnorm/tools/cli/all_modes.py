"""`bench --mode=all`: stock and fused in each mode, against Keras' own default."""

import json
import statistics
import sys
from dataclasses import asdict, replace
from typing import Any

import keras

from keras_fastnorm.tools.cli import bench, doctor, workloads
from keras_fastnorm.tools.cli.contenders import ContenderFailed
from keras_fastnorm.tools.cli.workloads import Workload
from keras_fastnorm.tools.timing import pairing

# For each backend, the modes that differ, and what `compile` takes for them.
_ARGUMENTS = {
    "tensorflow": {
        "graph": "jit_compile=False",
        "eager": "run_eagerly=True",
        "xla": "jit_compile=True",
    },
    "jax": {"graph": "jit_compile=True", "eager": "run_eagerly=True"},
    "torch": {"graph": "jit_compile=False", "xla": "jit_compile=True"},
}


def run(workload: Workload, rounds: int, as_json: bool) -> int:
    """Returns the exit status: 1 if any first loss differs from the default's."""
    workload = replace(workload.checked(), mode=workloads.default_mode())
    rows: list[dict[str, Any]] = []
    failures = {}
    for mode in sorted(_ARGUMENTS[keras.backend.backend()], key=lambda m: m != workload.mode):
        try:
            rows += _against_the_default(workload, mode, rounds)
        except ContenderFailed as error:
            if mode == workload.mode:
                raise
            failures[mode] = str(error)
    right = [row for row in rows if row["same_loss"]] or rows[:1]
    fastest = max(right, key=lambda row: row["speedup"]["median"])
    precision = workloads.resolved(workload.precision)
    summary = {
        **asdict(workload),
        **{"mode": "all", "precision": precision},
        **{"default": workload.mode, "environment": doctor.environment()},
        **{
            "rows": rows,
            "failures": failures,
            "fastest": _lines(fastest, precision, workload.work),
        },
        **{key: all(row[key] for row in rows) for key in ("same_loss", "values_compared")},
    }
    print(json.dumps(summary, indent=2) if as_json else _table(summary))
    if not summary["same_loss"]:
        print("Error: the first results differ, or are not finite.", file=sys.stderr)
    return 0 if summary["same_loss"] else 1


def _against_the_default(default: Workload, mode: str, rounds: int) -> list[dict[str, Any]]:
    """Times stock and fused in one mode. One at a time, since each process holds a whole model."""
    entries = {f"stock {default.mode}": default.contender(False)}
    for side in ("stock", "fused"):
        entries[f"{side} {mode}"] = replace(default, mode=mode).contender(side == "fused")
    results = bench.race(f"{default.model}, {mode}", entries, rounds)
    baseline, precision = results[f"stock {default.mode}"], workloads.resolved(default.precision)
    return [
        {
            **{"mode": mode, "side": side},
            "ms_per_batch": 1000 * statistics.median(result.seconds),
            "peak_memory_mb": result.peak_mb,
            "speedup": pairing.ratio(baseline.seconds, result.seconds)._asdict(),
            "same_loss": bench.same_loss(baseline, result, precision),
            "values_compared": bench.is_telling(baseline, precision),
        }
        for side in ("stock", "fused")
        for result in [results[f"{side} {mode}"]]
    ]


def _lines(row: dict[str, Any], precision: str, work: str) -> list[str]:
    method = "fit" if work == "train" else work
    lines = [f"model.compile(..., {_ARGUMENTS[keras.backend.backend()][row['mode']]})"]
    if row["side"] == "fused":
        callback = f'keras_fastnorm.FastNormCallback("{precision}")'
    elif precision != "float32":
        callback = f'keras_fastnorm.FastNormCallback("{precision}", False, convert=False, '
        callback += "fuse_optimizer=False)"
    else:
        return [*lines, f"model.{method}(...)"]
    return [*lines, f"model.{method}(..., callbacks=[{callback}])"]


def _table(summary: dict[str, Any]) -> str:
    lines = [*bench.heading(summary), ""]
    lines.append(f"{'mode':7}{'side':7}{'ms per batch':>13}{'peak MiB':>10}  speed-up")
    for row in summary["rows"]:
        is_default = (row["mode"], row["side"]) == (summary["default"], "stock")
        gain = "Keras' default" if is_default else str(pairing.Ratio(**row["speedup"]))
        gain += "" if row["same_loss"] else ", but its result differs"
        figures = f"{row['ms_per_batch']:13.1f}{row['peak_memory_mb']:10.0f}"
        lines.append(f"{row['mode']:7}{row['side']:7}{figures}  {gain}")
    lines += [f"{mode:7}failed: {why}" for mode, why in summary["failures"].items()]
    lines.append(bench.verdict(summary))
    return "\n".join([*lines, "\nThe fastest:", *(f"    {line}" for line in summary["fastest"])])
