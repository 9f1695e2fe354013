"""Times several contestants in turns, so that a machine's changing load falls on all alike."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

_TURN_SECONDS = 0.05
_FEWEST_ROUNDS = 5
# The kernel adds up other threads' processor time once a tick, which may be 10 ms.
_QUIET_SECONDS = 0.011
_MOST_QUIET_CHECKS = 50


class Latency(NamedTuple):
    """Seconds a call. `spread` is the range of the middle half of the calls, over the median."""

    median: float
    mean: float
    least: float
    p90: float
    p99: float
    spread: float
    calls: int

    @classmethod
    def of(cls, seconds: Sequence[float]) -> Latency:
        percentiles = np.percentile(seconds, [0, 25, 50, 75, 90, 99])
        least, low, median, high, p90, p99 = percentiles.tolist()
        return cls(
            median=median,
            mean=float(np.mean(seconds)),
            least=least,
            p90=p90,
            p99=p99,
            spread=(high - low) / median,
            calls=len(seconds),
        )


def interleave(
    contestants: Mapping[str, Callable[[], object]], seconds: float = 1.0
) -> dict[str, Latency]:
    """Time each contestant for about `seconds`, in short turns whose order rotates."""
    names = list(contestants)
    samples: dict[str, list[float]] = {name: [] for name in names}
    rounds = max(_FEWEST_ROUNDS, round(seconds / _TURN_SECONDS))
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        for number in range(rounds):
            first = number % len(names)
            for name in names[first:] + names[:first]:
                if len(names) > 1:
                    wait_for_idle_threads()
                samples[name] += turn(contestants[name], seconds / rounds)
    finally:
        if was_collecting:
            gc.enable()
    return {name: Latency.of(samples[name]) for name in names}


def wait_for_idle_threads() -> None:
    """Thread pools spin after a call, and would take a core from the next contestant."""
    for _ in range(_MOST_QUIET_CHECKS):
        before = time.process_time()
        time.sleep(_QUIET_SECONDS)
        if time.process_time() - before < _QUIET_SECONDS / 10:
            return


def turn(call: Callable[[], object], seconds: float) -> list[float]:
    """The time of each of the calls that fit in `seconds`, of which there is at least one."""
    call()  # Not timed: it refills the caches and wakes the contestant's own threads.
    clock = time.perf_counter
    samples: list[float] = []
    end = clock() + seconds
    while True:
        started = clock()
        call()
        finished = clock()
        samples.append(finished - started)
        if finished >= end:
            return samples
