"""Runs each contender in a process of its own, which sleeps while the others take their turns.

So none shares another's memory, caches of traces or settings.
"""

import contextlib
import json
import os
import pkgutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from keras_fastnorm import hardware
from keras_fastnorm.backends import BACKEND
from keras_fastnorm.tools.batch_size import memory
from keras_fastnorm.tools.timing import pairing, shares
from keras_fastnorm.tools.timing.shares import Shares

# Otherwise the first process would take a whole GPU.
_SHARE_GPU = {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


class ContenderFailed(Exception):
    pass


@dataclass(frozen=True)
class Contender:
    """`factory(**arguments)` gives a function that takes one step and returns its loss."""

    factory: str  # "module:function"
    arguments: Mapping[str, Any]
    environment: Mapping[str, str] = field(default_factory=dict)
    profiled: bool = False  # whether to profile by layer. The function must then have a `model`.


@dataclass(frozen=True)
class Result:
    first_loss: float
    first_seconds: float
    seconds: list[float]
    peak_mb: float  # of the GPU if there is one, and else of the process
    shares: Shares | None = None
    samples: Sequence[Sequence[float]] = ()  # of the first step's results, if the step keeps any


def race(
    contenders: Mapping[str, Contender], rounds: int, tick: Callable[[], object] = lambda: None
) -> dict[str, Result]:
    """Times the contenders in turns. Calls `tick` `rounds + 2` times for each."""
    with contextlib.ExitStack() as stack:
        workers = {name: _Worker(name, each, stack) for name, each in contenders.items()}
        for worker in workers.values():  # so that none is still starting while another is timed
            worker.ask("ready")
        firsts = {}
        for name, worker in workers.items():
            firsts[name] = worker.ask("first")
            tick()
        times = pairing.alternate({n: w.time for n, w in workers.items()}, rounds, tick)
        results = {}
        for name, worker in workers.items():
            peak = worker.ask("peak")
            parts = worker.ask("shares") if contenders[name].profiled else None
            loss, seconds, samples = firsts[name]
            results[name] = Result(loss, seconds, times[name], peak, parts, samples)
        return results


class _Worker:
    def __init__(self, name: str, contender: Contender, stack: contextlib.ExitStack) -> None:
        self._name = name
        self._log = stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        code = f"import {__name__} as worker; worker.serve()"
        self._process: Any = subprocess.Popen(
            [sys.executable, "-c", code, contender.factory, json.dumps(dict(contender.arguments))],
            env={**_SHARE_GPU, **os.environ, **contender.environment},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            bufsize=0,
        )
        stack.enter_context(self._process)
        stack.callback(self._process.kill)

    def time(self) -> float:
        return float(self.ask("time"))

    def ask(self, request: str) -> Any:
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(f"{request}\n".encode())
        for line in self._process.stdout:
            if line.startswith(b'{"keras_fastnorm"'):  # the frameworks print here too
                kind, value = json.loads(line)["keras_fastnorm"]
                if kind == "error":
                    raise ContenderFailed(value)
                return value
        status = self._process.wait()
        self._log.seek(0)
        cause = "".join(self._log.read().strip().splitlines()[-1:])
        cause = "It was killed, probably for lack of memory." if status == -9 else cause
        raise ContenderFailed(f"The {self._name} process ended with status {status}. {cause}")


def serve() -> None:
    def answer(kind: str, value: Any) -> None:
        print("\n" + json.dumps({"keras_fastnorm": [kind, value]}), flush=True)

    try:
        step = pkgutil.resolve_name(sys.argv[1])(**json.loads(sys.argv[2]))
        for request in map(str.strip, sys.stdin):
            if request == "ready":
                answer("value", None)
            elif request == "first":
                start = time.perf_counter()
                answer("value", [step(), time.perf_counter() - start, getattr(step, "samples", [])])
            elif request == "time":
                answer("value", pairing.timer(step)())
            elif request == "shares":
                answer("value", shares.measure(step.model, step))
            elif hardware.has_gpu():
                answer("value", BACKEND.devices.peak_during(step))
            else:
                answer("value", memory.peak_mb())
    except Exception as error:  # whatever a user's model raises, they get its message
        answer("error", " ".join(str(error).split())[:500] or type(error).__name__)
