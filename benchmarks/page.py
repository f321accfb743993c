"""Writes measurements into docs/performance.md, and reads them back."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

DOCS = Path(__file__).resolve().parents[1] / "docs"
PAGE = DOCS / "performance.md"


def row(cells: Sequence[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(map(row, [header, ["---"] * len(header), *rows]))


def _split(section: str, path: Path) -> tuple[str, str, str]:
    """Before a section's text, that text, and after it."""
    start, end = f"<!-- {section} -->\n", f"<!-- /{section} -->"
    before, _, rest = path.read_text().partition(start)
    text, found, after = rest.partition(end)
    if not found:
        raise ValueError(f"Expected {path} to hold {start.strip()} and {end}.")
    return before + start, text, end + after


def replace(section: str, text: str, path: Path = PAGE) -> None:
    before, _, after = _split(section, path)
    path.write_text(f"{before}{text}\n{after}")


def read(section: str, path: Path = PAGE) -> list[dict[str, str]]:
    """The rows of a section that is one table."""
    lines = _split(section, path)[1].splitlines()
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return [dict(zip(header, cells, strict=True)) for cells in rows]


def chart(ratios: Mapping[str, Sequence[float]], path: Path, title: str) -> None:
    """A bar for each model, from its median and quartiles."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 5.4), dpi=110, layout="constrained")
    axes, spans = figure.subplots(), list(ratios.values())
    errors = [[m - low for m, low, _ in spans], [high - m for m, _, high in spans]]
    bars = axes.barh(list(ratios), [span[0] for span in spans], xerr=errors, color="#1b7f5c")
    axes.bar_label(bars, fmt="%.2f", fontsize=8, padding=3)
    axes.axvline(1, color="#888888", linewidth=1)
    axes.invert_yaxis()
    axes.set_xlabel("speed, relative to stock Keras 3")
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title, fontsize=10)
    figure.savefig(path)
