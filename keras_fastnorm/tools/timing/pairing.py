"""Compares timings on a noisy machine: contenders take turns, and each round gives a ratio."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from rich import markup
from rich.console import Console
from rich.progress import Progress

Timer = Callable[[], float]  # runs some work, and gives the seconds that one step took


class Ratio(NamedTuple):
    """The median of the rounds' ratios, and their quartiles."""

    median: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.median:.2f}x ({self.low:.2f}-{self.high:.2f})"

    def sentence(self) -> str:
        return f"Speed-up: {self}, the median and quartiles of the paired ratios."


@contextlib.contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[], object]]:
    """A bar, in a terminal or a notebook. Yields the function that advances it."""
    # It is drawn between timings, and not by a thread during them.
    with Progress(console=Console(stderr=True), transient=True, auto_refresh=False) as bar:
        task = bar.add_task(markup.escape(title), total=total)
        bar.refresh()
        yield lambda: bar.update(task, advance=1, refresh=True)


def ratio(slower: Sequence[float], faster: Sequence[float]) -> Ratio:
    ratios = [a / b for a, b in zip(slower, faster, strict=True)]
    low, median, high = statistics.quantiles(ratios * (1 + (len(ratios) < 2)), method="inclusive")
    return Ratio(median, low, high)


def timer(step: Callable[[], object], least_seconds: float = 0.2) -> Timer:
    """A timer that repeats a quick step and takes the median, since the first may be cache-cold."""

    def run() -> float:
        times: list[float] = []
        while not times or sum(times) < least_seconds:
            start = time.perf_counter()
            step()
            times.append(time.perf_counter() - start)
        return statistics.median(times)

    return run


def alternate(
    timers: Mapping[str, Timer], rounds: int, tick: Callable[[], object] = lambda: None
) -> dict[str, list[float]]:
    """One round to warm up, then `rounds` of them, in an order that reverses each time."""
    times: dict[str, list[float]] = {name: [] for name in timers}
    for index in range(1 + rounds):
        for name in list(timers)[:: -1 if index % 2 else 1]:
            times[name].append(timers[name]())
            tick()
    return {name: values[1:] for name, values in times.items()}
