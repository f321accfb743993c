"""At its first use on a device, a Triton kernel must prove right, and faster than PyTorch's."""

import math
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import keras
import torch

from keras_fastnorm.backends.torch import context
from keras_fastnorm.backends.torch.triton import launch
from keras_fastnorm.ops import kernels

ROUTE = "triton"

Run = Callable[[], Sequence[Any]]
# Gives our run and PyTorch's, each with its own copy of the same random tensors.
Contenders = Callable[[], tuple[Run, Run]]

# Relative RMS error. It allows for bfloat16, and for an element on the other side of a kink.
_TOLERANCE = 0.01
_ROUNDS, _CALLS = 5, 4
# Size classes, each timed at half its limit. Past the last, only bandwidth counts.
_SIZES = [4**power for power in range(8, 14)]

_checks: dict[Hashable, str] = {}
_races: dict[Hashable, str] = {}


def applies(work: Any, here: kernels.Context) -> bool:
    return not here.on_cpu or kernels.forced() == ROUTE


def size_class(count: int, limits: Sequence[int] = ()) -> int:
    limits = limits or _SIZES
    size = limits[-1]
    for limit in limits[-2::-1]:  # by comparisons, which leave a compiler's sizes symbolic
        if count <= limit:
            size = limit
    return size


def verdict(
    device: str, variant: Hashable, small: Contenders, size: Hashable, real: Contenders
) -> str:
    """Why this variant of a kernel must not run at this size, or an empty string."""
    if device == "cpu" and not launch.is_interpreted():
        return "Triton runs on a CPU only under TRITON_INTERPRET=1"
    if not device.startswith(("cpu", "cuda")):
        return f"our Triton kernels are for CUDA, not {device}"
    stages: list[tuple] = [(_checks, (device, variant), _check, small)]
    if kernels.forced() != ROUTE and not torch.are_deterministic_algorithms_enabled():
        stages.append((_races, (device, variant, size), _race, real))
    for results, key, stage, contenders in stages:
        if not launch.failure and key not in results:
            if context.is_capturing():
                return "it can't be tried while a CUDA graph is captured"
            # A new thread is outside the user's autograd modes, traces and scopes.
            with ThreadPoolExecutor(1) as thread:
                results[key] = thread.submit(_attempt, device, stage, contenders).result()
        if reason := launch.failure or results[key]:
            return reason
    return ""


def facts() -> dict[str, str]:
    if not applies(None, context.context([None], True)):
        return {}
    right, won = (list(results.values()).count("") for results in (_checks, _races))
    outcome = f"{right} of {len(_checks)} right; {won} of {len(_races)} faster than PyTorch's"
    return {"triton": launch.version(), "kernels tried": launch.failure or outcome}


def _attempt(device: str, stage: Callable[[Run, Run, str], str], contenders: Contenders) -> str:
    try:
        # A new thread starts on GPU 0, and would open a context there.
        if device.startswith("cuda"):
            torch.cuda.set_device(device)
        with keras.device(device):
            return stage(*contenders(), device)
    except torch.OutOfMemoryError:
        return "there was no memory to try Triton's kernel in"
    except Exception as error:  # an untested device may fail in any way
        return launch.give_up(launch.describe(error))


def _check(ours: Run, theirs: Run, device: str) -> str:
    for _ in range(2):  # the second launch uses the cached kernel, so check it too
        for actual, expected in zip(ours(), theirs(), strict=True):
            error, size = (x.detach().float().norm() for x in (actual - expected, expected))
            if not error <= _TOLERANCE * size:
                return launch.give_up(f"a Triton kernel gave a wrong result on {device}")
    return ""


def _race(ours: Run, theirs: Run, device: str) -> str:
    """Times both by the wall clock, since the host's overhead dominates small kernels."""
    best = [math.inf, math.inf]
    for _ in range(_ROUNDS):
        best = [min(t, _seconds(run, device)) for t, run in zip(best, (ours, theirs), strict=True)]
    return "" if best[0] < best[1] else "Triton's kernel was slower at this size"


def _seconds(run: Run, device: str) -> float:
    wait = torch.get_device_module(device).synchronize
    wait(device)
    start = time.perf_counter()
    for _ in range(_CALLS):
        run()
    wait(device)
    return time.perf_counter() - start


def numbers(device: str) -> Callable[..., Any]:
    """A source of normal float32 tensors that leaves the user's generators alone."""
    generator = torch.Generator(device).manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator, device=device)
