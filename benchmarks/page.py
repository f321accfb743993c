"""Writes measurements into docs/performance.md."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

DOCS = Path(__file__).resolve().parents[1] / "docs"


def row(cells: Sequence[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(map(row, [header, ["---"] * len(header), *rows]))


def replace(section: str, text: str, path: Path = DOCS / "performance.md") -> None:
    """Rewrites what stands between a section's two markers."""
    start, end = f"<!-- {section} -->\n", f"<!-- /{section} -->"
    before, _, rest = path.read_text().partition(start)
    _, found, after = rest.partition(end)
    if not found:
        raise ValueError(f"Expected {path} to hold {start.strip()} and {end}.")
    path.write_text(f"{before}{start}{text}\n{end}{after}")


def chart(ratios: Mapping[str, Mapping[str, Sequence[float]]], path: Path, title: str) -> None:
    """A group of bars for each model, from each contender's median and quartiles."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.4), dpi=110, layout="constrained")
    axes, names = figure.subplots(), list(next(iter(ratios.values())))
    colors, width = ["#b8b8b8", "#8fa9c4", "#d9b08c", "#1b7f5c"], 0.85 / len(names)
    for index, (name, color) in enumerate(zip(names, colors, strict=True)):
        spans = [by_name[name] for by_name in ratios.values()]
        places = [i + width * (index - (len(names) - 1) / 2) for i in range(len(spans))]
        errors = [[m - low for m, low, _ in spans], [high - m for m, _, high in spans]]
        bars = axes.bar(places, [s[0] for s in spans], width, yerr=errors, label=name, color=color)
        axes.bar_label(bars, fmt="%.2f", fontsize=8)
    axes.set_xticks(range(len(ratios)), list(ratios))
    axes.set_ylabel("speed, relative to stock Keras 3")
    axes.set_title(title, fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(names), frameon=False)
    figure.savefig(path)
