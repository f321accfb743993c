"""history.csv and curves.png: the logged figures of a whole run."""

import csv
from collections.abc import Mapping, Sequence
from pathlib import Path

from resnet50 import folder

Row = Mapping[str, float | None]

_COLUMNS = (
    *("step", "epoch", "loss", "cross_entropy", "top1", "top5"),
    *("validation_cross_entropy", "validation_top1", "validation_top5"),
)
# For each panel, its lines: the column, the label, and the style.
_PANELS = {
    "loss": (
        ("loss", "training, with L2", "C7:"),
        ("cross_entropy", "training", "C0.-"),
        ("validation_cross_entropy", "validation", "C1o-"),
    ),
    "top-1 accuracy": (("top1", "training", "C0.-"), ("validation_top1", "validation", "C1o-")),
}


def write(model_dir: Path, rows: Sequence[Row]) -> list[Path]:
    table, picture = model_dir / folder.HISTORY, model_dir / folder.CURVES
    with folder.replacing(table) as draft, draft.open("w", newline="") as file:
        writer = csv.DictWriter(file, _COLUMNS, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)
    with folder.replacing(picture) as draft:
        _draw(rows, draft)
    return [table, picture]


def _draw(rows: Sequence[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), dpi=100, layout="constrained")
    for axes, (title, lines) in zip(figure.subplots(1, 2), _PANELS.items(), strict=True):
        for column, label, style in lines:
            points = [(row["step"], row[column]) for row in rows if row.get(column) is not None]
            axes.plot([x for x, _ in points], [y for _, y in points], style, label=label)
        axes.set(title=title, xlabel="step")
        axes.set_ylim(0, 1.02 if "accuracy" in title else None)
        axes.legend(frameon=False)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)
