"""`bench`: stock against fused, on one model."""

import json
import math
import statistics
import sys
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from keras_fastnorm.tools.cli import contenders, doctor
from keras_fastnorm.tools.cli.contenders import Contender, Result
from keras_fastnorm.tools.cli.workloads import Workload, resolved
from keras_fastnorm.tools.timing import pairing, shares

_SIDES = ("stock", "fused")
_LINES = (
    ("ms per batch", "ms_per_batch", ".1f"),
    ("images per second", "images_per_second", ".1f"),
    ("first step, s", "first_step_seconds", ".1f"),
    ("peak memory, MiB", "peak_memory_mb", ".0f"),
    ("first loss", "loss", ".5f"),
)


def run(workload: Workload, rounds: int, as_json: bool) -> int:
    """Returns the exit status: 1 if the two sides' losses differ."""
    workload = workload.checked()
    fused = replace(workload.contender(True), profiled=True)
    results = race(workload.model, {"stock": workload.contender(False), "fused": fused}, rounds)
    summary = summarize(workload, results)
    print(json.dumps(summary, indent=2) if as_json else _table(summary))
    if not summary["same_loss"]:
        print("Error: the two sides' results differ, or are not finite.", file=sys.stderr)
    return 0 if summary["same_loss"] else 1


def race(title: str, entries: dict[str, Contender], rounds: int) -> dict[str, Result]:
    with pairing.progress(title, len(entries) * (rounds + 2)) as tick:
        return contenders.race(entries, rounds, tick)


def summarize(workload: Workload, results: dict[str, Result]) -> dict[str, Any]:
    stock, fused = (results[side] for side in _SIDES)
    precision = resolved(workload.precision)
    return {
        **asdict(workload),
        "precision": precision,
        "environment": doctor.environment(),
        **{side: _figures(results[side], workload.batch_size) for side in _SIDES},
        "speedup": pairing.ratio(stock.seconds, fused.seconds)._asdict(),
        "same_loss": same_loss(stock, fused, precision),
        "values_compared": is_telling(stock, precision),
        "shares": fused.shares,
    }


def same_loss(stock: Result, fused: Result, precision: str) -> bool:
    """Whether the first steps agree. Later ones can't: training amplifies rounding errors."""
    tolerance = 1e-3 if precision == "float32" else 3e-2
    if not abs(fused.first_loss - stock.first_loss) <= tolerance * abs(stock.first_loss):
        return False
    # An untrained network magnifies half precision's rounding until single values tell nothing.
    pairs = zip(stock.samples, fused.samples, strict=True) if precision == "float32" else ()
    return all(_size(np.subtract(a, b)) <= 1e-2 * np.std(a) + 1e-6 * _size(a) for a, b in pairs)


def is_telling(stock: Result, precision: str) -> bool:
    """Whether the values that were compared vary by enough for an error to show."""
    return precision == "float32" and any(np.std(a) > 1e-4 * _size(a) for a in stock.samples)


def _size(values: Any) -> float:
    return float(np.sqrt(np.mean(np.square(values))))


def _figures(result: Result, batch_size: int) -> dict[str, float | None]:
    seconds = statistics.median(result.seconds)
    return {
        "ms_per_batch": 1000 * seconds,
        "images_per_second": batch_size / seconds,
        "first_step_seconds": result.first_seconds,
        "peak_memory_mb": result.peak_mb,
        "loss": result.first_loss if math.isfinite(result.first_loss) else None,
    }


def heading(summary: dict[str, Any]) -> list[str]:
    size = f", {summary['image_size']} px" if summary["image_size"] else ""
    return [
        "{model}, batch {batch_size}{size}, {precision}, {mode}, {work}".format(
            **summary, size=size
        ),
        "; ".join(f"{name}: {value}" for name, value in summary["environment"].items()),
    ]


def verdict(summary: dict[str, Any]) -> str:
    results = "losses and gradients" if summary["work"] == "train" else "outputs"
    if not summary["same_loss"]:
        return f"The {results} differ."
    if summary["values_compared"]:
        return f"{'All' if summary['mode'] == 'all' else 'Both'} give the same {results}."
    why = "they are all nearly equal" if summary["precision"] == "float32" else "of the precision"
    return f"The {results} were compared only roughly, because {why}."


def _table(summary: dict[str, Any]) -> str:
    lines = [*heading(summary), f"\n{'':18}{'stock':>12}{'fused':>12}"]
    noun = "loss" if summary["work"] == "train" else "output"
    for label, key, style in _LINES:
        values = (math.nan if summary[s][key] is None else summary[s][key] for s in _SIDES)
        label = label.replace("loss", noun)
        lines.append(f"{label:18}" + "".join(f"{value:>12{style}}" for value in values))
    lines += ["", pairing.Ratio(**summary["speedup"]).sentence()]
    lines.append(verdict(summary))
    return "\n".join(lines + (["", *shares.table(summary["shares"])] if summary["shares"] else []))
