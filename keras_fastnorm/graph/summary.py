"""A report's rows, and how it prints in a terminal and in a notebook."""

import html
import textwrap
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from keras_fastnorm.graph import causes, choices
from keras_fastnorm.graph.choices import Finding, name_of
from keras_fastnorm.graph.parts import Estimate, Part
from keras_fastnorm.ops.kernels import Route

_WIDTH, _HEIGHT = 80, 24
_NARROWEST = 30  # of a table's last column, which wraps
_LEAST_SHARE = 0.005

Cells = Sequence[Sequence[str]]  # the header first


class Row(NamedTuple):
    layer: str
    route: str
    fused_with: tuple[str, ...]
    reason: str

    @classmethod
    def of(cls, found: Finding) -> "Row":
        choice = found.choice
        fused_with = choice.fused_with if choice.host is None else (name_of(choice.host),)
        return cls(
            found.layer.name, choice.route.name, fused_with, causes.with_advice(found.reason())
        )


class Table(list[Row]):
    """A list of rows that prints in full."""

    def _cells(self) -> Cells:
        rows = [(r.layer, r.route, " + ".join(r.fused_with) or "-", r.reason) for r in self]
        return [Row._fields, *rows]

    def __repr__(self) -> str:
        return "\n".join(aligned(self._cells()))

    def _repr_html_(self) -> str:
        return _as_html(self._cells())


class Report(list[Row]):
    """The rows of all layers. It prints as a summary of one screen."""

    def __init__(
        self, findings: Sequence[Finding], estimate: Estimate, basis: str, notes: Iterable[str]
    ) -> None:
        """`basis` tells which pass it describes, and how that was estimated."""
        super().__init__(map(Row.of, findings))
        self.layers, self.notes = Table(self), tuple(notes)
        self.share = estimate.share if estimate.parts else None
        self._estimate, self._basis = estimate, basis
        self._programs = [run.program for run in choices.runs_of(findings)]

    @property
    def programs(self) -> list[str]:
        """Each with a line for each node, which ends in its route."""
        return list(map(str, {id(program): program for program in self._programs}.values()))

    def __repr__(self) -> str:
        parts = self._parts()
        while len(lines := self._lines(parts)) > _HEIGHT and parts:
            # What stays stock matters more to a reader than what we run.
            parts.remove(min(parts, key=lambda part: part.work.total / (1 + 4 * part.is_ours)))
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        first, *last = (
            f"<p>{html.escape(text)}</p>"
            for text in (f"{self._estimate} {self._basis}", *self.notes)
        )
        return "".join([first, *map(_as_html, self._tables(self._parts())), *last])

    def _parts(self) -> list[Part]:
        estimate = self._estimate
        return [x for x in estimate.parts if estimate.share_of(x.work.total) >= _LEAST_SHARE]

    def _lines(self, parts: list[Part]) -> list[str]:
        lines = [*wrapped(str(self._estimate)), *wrapped(self._basis)]
        for cells in self._tables(parts):
            lines += ["", *aligned(cells)]
        notes = [line for note in self.notes for line in wrapped(note, "  ")]
        return [*lines, *[""] * bool(notes), *notes]

    def _tables(self, parts: list[Part]) -> list[Cells]:
        left, ours = [("share", "left to Keras", "why")], [("share", "in our kernels", "how")]
        before: dict[bool, Route] = {}
        for part in parts:
            text = causes.with_advice(part.route.reason)
            if part.route.name != "stock":
                fused = f", with {', '.join(part.fused_with)}" * bool(part.fused_with)
                text = f"{part.route.name}{fused}" + f"; {text}" * bool(text)
            share = self._estimate.share_of(part.work.total)
            name = f"{part.layers} {part.name}" if part.layers else part.name
            rows = ours if part.is_ours else left
            is_repeated = part.route.reason and part.route == before.get(part.is_ours)
            rows.append((f"{share:5.0%}", name, "the same" if is_repeated else text))
            before[part.is_ours] = part.route
        return [cells for cells in (left, ours) if len(cells) > 1]


def wrapped(text: str, indent: str = "", width: int = _WIDTH) -> list[str]:
    """Only between words."""
    return textwrap.wrap(
        text, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


def aligned(cells: Cells) -> list[str]:
    """The last column wraps. Where the others leave too little room, it gets its own lines."""
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)][:-1]
    start = sum(widths) + 2 * len(widths)
    lines = []
    for *others, last in cells:
        head = "".join(cell.ljust(width + 2) for cell, width in zip(others, widths, strict=True))
        if _WIDTH - start >= _NARROWEST or start + len(last) <= _WIDTH:
            first, *rest = wrapped(last, width=max(_WIDTH - start, 1)) or [""]
            lines += [head + first, *(" " * start + line for line in rest)]
        else:
            lines += [head, *(f"    {line}" for line in wrapped(last, width=_WIDTH - 4))]
    return [line.rstrip() for line in lines]


def _as_html(cells: Cells) -> str:
    def row(tag: str, texts: Sequence[str]) -> str:
        own = (f'<{tag} style="text-align: left">{html.escape(text)}</{tag}>' for text in texts)
        return f"<tr>{''.join(own)}</tr>"

    return f"<table>{row('th', cells[0])}{''.join(row('td', x) for x in cells[1:])}</table>"
