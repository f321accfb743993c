"""A report's rows, and how it prints."""

import collections
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import keras

from keras_fastnorm.graph.choices import Choice

CAPTURED = "its `call` is captured, and the layers in it have their own rows"
_WIDTH = 100
_MOST_REASONS = 7


class Row(NamedTuple):
    layer: str
    route: str
    fused_with: tuple[str, ...]
    reason: str


class Finding(NamedTuple):
    layer: keras.Layer
    choice: Choice
    listed: bool = False  # whether iterating over the report gives its row

    @property
    def is_left(self) -> bool:
        return self.choice.route.name == "stock"

    def reason(self, by_type: bool = False) -> str:
        """With `by_type`, it names no single layer, so that equal cases can be counted."""
        operation, why = self.choice.stop or (None, "")
        if operation is self.layer:
            why = f"it {why}"
        elif operation is not None:
            why = (
                f"the {type_name(operation)} after it {why}"
                if by_type
                else f"{name_of(operation)} {why}"
            )
        return self.choice.route.noting(why).reason

    def row(self) -> Row:
        fused_with = (
            self.choice.fused_with if self.choice.host is None else (name_of(self.choice.host),)
        )
        reason = self.reason() or ("no kernel of ours runs it here" if self.is_left else "")
        return Row(self.layer.name, self.choice.route.name, fused_with, reason)


class Table(list[Row]):
    """A list of rows that prints in full."""

    def __repr__(self) -> str:
        rows = [(r.layer, r.route, " + ".join(r.fused_with) or "-", r.reason) for r in self]
        return "\n".join(aligned([Row._fields, *rows]))


class Report(list[Row]):
    """The rows of the norms, with those of all layers in `layers`. It prints as a summary."""

    layers: Table
    notes: tuple[str, ...]
    _programs: list[Any]
    _summary: list[str]

    @classmethod
    def of(cls, findings: Sequence[Finding], notes: Iterable[str]) -> "Report":
        report = cls(finding.row() for finding in findings if finding.listed)
        report.layers = Table(finding.row() for finding in findings)
        ran = {id(f.choice.program): f.choice.program for f in findings if f.choice.program}
        report._programs = list(ran.values())
        report.notes, report._summary = tuple(notes), _summarize(findings)
        return report

    @property
    def programs(self) -> list[str]:
        """Each with a line for each node, which ends in its route."""
        return list(map(str, self._programs))

    def __repr__(self) -> str:
        return "\n".join([*self._summary, *self.notes])


def type_name(operation: object) -> str:
    if not isinstance(operation, keras.Operation):
        return f"`{name_of(operation)}`"
    # Not `__name__`, which the fused layer shares with Keras' own.
    return type(operation).__qualname__.rpartition(".")[2]


def name_of(callee: object) -> str:
    return str(getattr(callee, "name", None) or getattr(callee, "__name__", ""))


def aligned(cells: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def _counted(names: Iterable[str], form: str = "{0} {1}") -> str:
    return ", ".join(form.format(n, name) for name, n in collections.Counter(names).most_common())


def _summarize(findings: Sequence[Finding]) -> list[str]:
    findings = [finding for finding in findings if finding.reason() != CAPTURED]
    ours, left = ([f for f in findings if f.is_left == wanted] for wanted in (False, True))
    lines = [f"keras_fastnorm runs {len(ours)} of {len(findings)} layers."]
    groups = collections.defaultdict(list)
    for finding in ours:
        groups[type_name(finding.layer), finding.choice.route.name].append(finding)
    cells = [("layers", "type", "route", "fused with")]
    for (name, route), group in groups.items():
        parts = [" + ".join(f.choice.fused_with) for f in group if f.choice.fused_with]
        parts += [
            f"the {type_name(f.choice.host)} that runs it"
            for f in group
            if f.choice.host is not None
        ]
        cells.append((str(len(group)).rjust(6), name, route, _counted(parts, "{1} ({0})")))
    lines += [line[:_WIDTH] for line in aligned(cells)] if ours else []

    # Those with weights come first: they take most of a step.
    for label, weighted in (("with weights", True), ("without weights", False)):
        if names := _counted(type_name(f.layer) for f in left if bool(f.layer.weights) == weighted):
            lines += _wrapped(f"Left to Keras, {label}: {names}", 3)
    cases = collections.Counter(
        (type_name(f.layer), f.reason(True)) for f in left + ours if f.reason()
    )
    for (name, reason), count in list(cases.items())[:_MOST_REASONS]:
        lines += _wrapped(f"- {count} {name}: {reason}", 2)
    if len(cases) > _MOST_REASONS:
        lines.append(f"- and {len(cases) - _MOST_REASONS} more reasons, in the report's `layers`")
    return lines


def _wrapped(text: str, most: int) -> list[str]:
    return textwrap.wrap(text, _WIDTH, subsequent_indent="  ", max_lines=most, placeholder=" ...")
