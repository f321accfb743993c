"""Two searches for the largest size that fits. They know nothing of models."""

import math
from collections.abc import Callable

# Shares of the room between the peak at size 1 and the limit. The rest is the margin, which
# covers the input pipeline and the drift of the peak from step to step.
_LOWEST, _AIM, _HIGHEST = 0.78, 0.84, 0.88
_MOST_GROWTH = 4

# The safety margin: the answer is this share of the largest size that ran.
_KEPT = 0.9


def by_failing(fits: Callable[[int], bool], cap: int) -> int:
    """Doubles until a size fails, then bisects. Size 1 is known to fit."""
    # The cap needs its margin like any other answer.
    top = math.ceil(cap / _KEPT)
    good = 1
    while good < top and fits(min(2 * good, top)):
        good = min(2 * good, top)
    return _bisect(fits, good, min(2 * good, top), cap)


def _bisect(fits: Callable[[int], bool], good: int, bad: int, cap: int) -> int:
    while bad - good > max(1, good // 32):
        size = (good + bad) // 2
        good, bad = (size, bad) if fits(size) else (good, size)
    size = min(cap, max(1, int(good * _KEPT)))
    # Failed steps may have left the memory fragmented.
    while size > 1 and not fits(size):
        size = max(1, int(size * _KEPT))
    return size


def by_measuring(
    peak_at: Callable[[int], float],
    cap: int,
    *,
    base: float,
    limit: float,
    idle: float,
    fatal: float,
) -> int:
    """Approaches the limit from below, predicting each size from the last two.

    Args:
        peak_at: The peak memory at a size; infinite if the size failed.
        cap: The largest size to consider.
        base: The peak at size 1, which is within the limit.
        limit: The memory to stay within.
        idle: The memory in use before any step.
        fatal: The memory at which the process would be killed.
    """
    room = limit - base
    size, used, power = 1, 0.0, 1.0
    while used < _LOWEST * room:
        growth = (_AIM * room / used) ** (1 / power) if used > 0 else math.inf
        wanted = 1 + (size - 1) * min(growth, _MOST_GROWTH) if size > 1 else 2
        # A fixed cost, such as compiling, can hide the growth. So assume that all of it grows.
        step_cost = max(base + used - idle, 1.0)
        safe = size * min((fatal - idle) / step_cost, max(2.0, (limit - idle) / step_cost))
        larger = int(min(wanted, safe, cap))
        if larger <= size:
            break
        now_used = peak_at(larger) - base
        if math.isinf(now_used):
            return _bisect(lambda n: peak_at(n) <= limit, size, larger, cap)
        if now_used > _HIGHEST * room:
            # Not measured again: an allocator that keeps its memory would repeat this peak.
            return size + max(0, int((larger - size) * (_AIM * room - used) / (now_used - used)))
        if size > 1 and now_used > used > 0:
            # A loss over all pairs of samples grows with the square of the size.
            slope = math.log(now_used / used) / math.log((larger - 1) / (size - 1))
            power = min(max(slope, 1.0), 2.0)
        size, used = larger, now_used
    return size
