"""The README's table and the chart, from the figures in the performance page."""

import re

import page
from steps import ALL_BACKENDS

Row = dict[str, str]
# The README's title for each, its work, and its name in the page.
_LINES = (
    ("Convolutional: ResNet50", "train", "ResNet50"),
    ("Convolutional: MobileNetV2", "train", "MobileNetV2"),
    ("Transformer: a small encoder", "train", "Encoder"),
    ("Transformer: a small decoder", "train", "Decoder"),
    ("Recurrent: two bidirectional LSTMs", "train", "LSTM"),
    ("Small: a convolutional network for digits", "train", "An epoch on digits"),
    ("Small: dense layers for a table", "train", "An epoch on the table"),
    ("`predict` with ResNet50", "predict", "ResNet50"),
)
_IN_THE_CHART = {"An epoch on digits": "digits", "An epoch on the table": "table"}


def _numbers(cell: str) -> list[float]:
    return [float(text.replace(",", "")) for text in re.findall(r"\d[\d,.]*", cell)]


def _rows() -> dict[tuple[str, str, str], Row]:
    """By backend, work and model."""
    rows = page.read("training") + page.read("backends")
    rows += [row | {"work": "predict"} for row in page.read("prediction") if row["batch"] == "16"]
    rows += page.read("transformers") + page.read("recurrent")
    rows += [row | {"model": row["work"], "work": "train"} for row in page.read("small")]
    return {(r.get("backend", "TensorFlow"), r.get("work", "train"), r["model"]): r for r in rows}


def _chart(rows: dict[tuple[str, str, str], Row]) -> None:
    bars = {
        _IN_THE_CHART.get(model, model): _numbers(row["speed-up"])
        for (backend, work, model), row in rows.items()
        if (backend, work) == ("TensorFlow", "train") and "batch 1" not in model
    }
    ranked = dict(sorted(bars.items(), key=lambda bar: -bar[1][0]))
    device = page.read("machine")[0]["device"]
    page.chart(ranked, page.DOCS / "speedup.png", f"Training on TensorFlow, float32 ({device})")


def table() -> str:
    rows, lines = _rows(), []
    _chart(rows)
    for title, work, model in _LINES:
        gains = (_numbers(rows[name, work, model]["speed-up"])[0] for name in ALL_BACKENDS.values())
        lines.append([title, *(f"{gain:.1f}×" for gain in gains)])  # noqa: RUF001
    stock, fused = _numbers(rows["TensorFlow", "train", "ResNet50"]["peak memory, MiB"])
    served = [row for row in page.read("serving") if row["batch"] == "1"]
    speeds = [_numbers(row["our speed over the faster peer's"])[0] for row in served]
    return (
        f"{page.table(['speed-up over stock Keras', *ALL_BACKENDS.values()], lines)}\n\n"
        f"ResNet50 trains in {fused / stock:.0%} of stock's peak memory on TensorFlow. "
        f"For serving, a `Predictor` answers a request at\n{min(speeds):.2f} to {max(speeds):.2f} "
        "times the speed of ONNX Runtime or OpenVINO, whichever is faster, with no export."
    )
