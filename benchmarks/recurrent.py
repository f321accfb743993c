"""Recurrent layers, and small models whose step is mostly overhead."""

import itertools
from collections.abc import Iterable
from typing import Any

import page
from language import COLUMNS, beside_pytorch, cells, sides
from steps import ALL_BACKENDS, ms, race

from keras_fastnorm.tools.cli.contenders import Contender
from keras_fastnorm.tools.timing.pairing import ratio

_SMALL: dict[str, tuple[str, Any]] = {
    "An epoch on digits": ("epoch", {"name": "digits", "batch": 128}),
    "An epoch on the table": ("epoch", {"name": "table", "batch": 256}),
    "An epoch on digits, batch 1, 8 filters": ("epoch", {"name": "digits", "batch": 1, "units": 8}),
    "An epoch on the table, batch 1, 8 units": ("epoch", {"name": "table", "batch": 1, "units": 8}),
    "An LSTM step, batch 1, 8 units": ("step", {"name": "lstm", "batch": 1, "units": 8}),
    "A GRU step, batch 1, 8 units": ("step", {"name": "gru", "batch": 1, "units": 8}),
}


def steps(backends: Iterable[str] = ALL_BACKENDS) -> str:
    models = {"lstm": "LSTM", "gru": "GRU"}
    return beside_pytorch("small_models:step", "sequence_peers:recurrent_step", models, backends)


def lengths() -> str:
    """The last layer has only its last output's gradient, which fades into denormals."""
    rows = []
    for name in ("lstm", "gru"):
        sizes = {str(n): {"name": name, "fused": True, "steps": n} for n in (1, 200, 2000)}
        entries = {n: Contender("small_models:step", own) for n, own in sizes.items()}
        empty, short, long = race(entries, 5).values()
        added = [found.peak_mb - empty.peak_mb for found in (short, long)]
        memory = f"{added[0]:,.0f} / {added[1]:,.0f}; {added[1] / added[0]:.1f}x"
        time = f"{ms(short, long)}; {ratio(long.seconds, short.seconds)}"
        rows.append([name.upper(), time, memory])
    return page.table(["200 / 2,000 steps", "ms", "MiB more than for one step"], rows)


def small(backends: Iterable[str] = ALL_BACKENDS) -> str:
    rows = []
    for backend, (title, (work, sizes)) in itertools.product(backends, _SMALL.items()):
        found = race(sides(f"small_models:{work}", backend, **sizes), 7)
        rows.append([title, ALL_BACKENDS[backend], *cells(found)[:3]])
    return page.table(["work", "backend", *COLUMNS[:3]], rows)
