"""The README's table and the chart, from the figures in the performance page."""

import re

import page
import steps


def _numbers(cell: str) -> list[float]:
    return [float(text.replace(",", "")) for text in re.findall(r"\d[\d,.]*", cell)]


def _speedup(row: dict[str, str]) -> str:
    return f"{_numbers(row['speed-up'])[0]:.1f}×"  # noqa: RUF001


def _memory(row: dict[str, str]) -> str:
    stock, fused = _numbers(row["peak memory, MiB"])
    return f"{fused / stock:.0%}"


def table() -> str:
    training = page.read("training")
    rows = [{**row, "work": "train", "backend": "TensorFlow"} for row in training]
    predictions = (row for row in page.read("prediction") if row["batch"] == "16")
    rows += [{**row, "work": "predict", "backend": "TensorFlow"} for row in predictions]
    found = {(r["backend"], r["work"], r["model"]): r for r in rows + page.read("backends")}
    columns = ((_speedup, "train"), (_memory, "train"), (_speedup, "predict"))
    lines = []
    for backend in ("TensorFlow", *steps.BACKENDS.values()):
        cells = [
            [cell(found[backend, work, m]) for m in steps.MAIN_MODELS] for cell, work in columns
        ]
        lines.append(
            [backend, *(" / ".join(pair) for pair in cells), "not measured", "not measured"]
        )

    device = page.read("machine")[0]["device"]
    bars = {row["model"]: _numbers(row["speed-up"]) for row in training}
    page.chart(bars, page.DOCS / "speedup.png", f"Training step on TensorFlow, float32 ({device})")
    header = ["backend", "x86-64 CPU: training speed", "its peak memory", "prediction speed"]
    return page.table([*header, "Arm CPU", "GPU"], lines)
