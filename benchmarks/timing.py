"""Timing of calls within one process."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxtensor.core.executables import select_route

_N_ROUNDS = 3
# Idle BLAS threads spin for a moment, and would slow whichever call runs next.
_PAUSE_SECONDS = 0.12


def seconds(call: Callable[[], Any]) -> float:
    """Return how long one call takes."""
    started = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - started


@select_route("compiled")
def interleaved(calls: Sequence[Callable[[], Any]], budget: float = 0.45) -> list[float]:
    """Return each call's median milliseconds, over about `budget` seconds of its own.

    The calls take turns, so that a drift in the machine's speed leaves their ratios alone. Plain
    calls are timed in their steady state, which is compiled.
    """
    for call in calls:
        seconds(call)
    times: list[list[float]] = [[] for _ in calls]
    for turn in range(1, _N_ROUNDS + 1):
        for call, own in zip(calls, times, strict=True):
            if own and sum(own) > 4 * budget:
                continue
            time.sleep(_PAUSE_SECONDS)
            own.append(seconds(call))
            while sum(own) < budget * turn / _N_ROUNDS:
                own.append(seconds(call))
    return [1000 * statistics.median(own) for own in times]


def timed(call: Callable[[], Any], budget: float = 2.0) -> tuple[float, Any]:
    """Return the median milliseconds of the calls that fit in `budget` seconds, and a result."""
    results: list[Any] = [None]

    def keep() -> Any:
        results[0] = call()
        return results[0]

    return interleaved([keep], budget)[0], results[0]
