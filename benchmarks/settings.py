"""Gives each contender on TensorFlow its better oneDNN setting, which a process reads only once."""

import contextlib
import functools
import multiprocessing
import os
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from typing import Any
from unittest import mock

from keras_fastnorm.tools.cli.contenders import Contender, Result
from keras_fastnorm.tools.timing import pairing

VARIABLE = "TF_ENABLE_ONEDNN_OPTS"
_FLAGS = {"on": "1", "off": "0"}

Steps = Mapping[str, Callable[[], object]]
_steps: dict[str, Callable[[], object]] = {}  # in a process of `small_steps`


def on_and_off(sides: Mapping[str, Contender]) -> dict[str, Contender]:
    return {
        f"{side} {name}": replace(contender, environment={**contender.environment, VARIABLE: flag})
        for side, contender in sides.items()
        for name, flag in _FLAGS.items()
    }


def better(results: Mapping[str, Result], side: str) -> str:
    """The name of that side's faster result."""
    own = [name for name in results if name in (side, f"{side} on", f"{side} off")]
    return min(own, key=lambda name: statistics.median(results[name].seconds))


def over_fastest(rivals: Iterable[Sequence[float]], ours: Sequence[float]) -> str:
    """A table's cell: our speed over that of the rival with the least median time."""
    return f"**{pairing.ratio(min(rivals, key=statistics.median), ours)}**"


def small_steps(
    make: Callable[[], tuple[Steps, Any]], rounds: int
) -> tuple[dict[str, list[float]], Any]:
    """Times steps that can share a process. `make` gives them, and any facts to pass on."""
    with contextlib.ExitStack() as stack:
        timers: dict[str, pairing.Timer] = {}
        for setting, flag in _FLAGS.items():
            pool = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            with mock.patch.dict(os.environ, {VARIABLE: flag}):
                names, facts = pool.submit(_load, make).result()
            timers |= {f"{name} {setting}": functools.partial(_ask, pool, name) for name in names}
        times = pairing.alternate(timers, rounds)
    both = {name: [times[f"{name} {setting}"] for setting in _FLAGS] for name in names}
    return {name: min(own, key=statistics.median) for name, own in both.items()}, facts


def _load(make: Callable[[], tuple[Steps, Any]]) -> tuple[list[str], Any]:
    steps, facts = make()
    _steps.update(steps)
    return list(steps), facts


def _ask(pool: ProcessPoolExecutor, name: str) -> float:
    return pool.submit(_time, name).result()


def _time(name: str) -> float:
    return pairing.timer(_steps[name])()
