"""The timer and the comparison of tensors, which every figure rests on."""

import itertools
import math

import numpy as np
import pytest

from ranvier.tools import units
from ranvier.tools.difference import difference, worst
from ranvier.tools.measuring import timing


class Clock:
    """Time moves only when a call or a sleep moves it. Threads spin until `busy_until`."""

    def __init__(self):
        self.now = self.used = self.busy_until = 0.0

    def perf_counter(self):
        return self.now

    def process_time(self):
        return self.used

    def sleep(self, seconds):
        self.used += min(max(self.busy_until - self.now, 0), seconds)
        self.now += seconds


def test_contestants_take_turns_and_never_meet_spinning_threads(monkeypatch):
    clock, calls = Clock(), []
    monkeypatch.setattr(timing, "time", clock)

    def spinner():
        calls.append("spinner")
        clock.now += 0.002
        clock.busy_until = clock.now + 0.1

    def quiet():
        calls.append("quiet")
        clock.now += 0.001 if clock.now >= clock.busy_until else 0.01

    found = timing.interleave({"spinner": spinner, "quiet": quiet}, seconds=0.5)
    assert found["spinner"].median == pytest.approx(0.002)
    assert found["quiet"].p99 == pytest.approx(0.001)
    assert len(list(itertools.groupby(calls))) > 10


def test_latency():
    found = timing.Latency.of(range(1, 102))
    assert (found.least, found.median, found.p90, found.p99) == (1, 51, 91, 100)
    assert found.spread == 50 / 51


@pytest.mark.parametrize(
    ("found", "expected", "largest", "within"),
    [
        ([1, 2], [1, 2], 0, True),
        (np.uint8([0]), np.uint8([255]), 255, False),
        ([2**62 + 1], [2**62], 1, False),
        ([100.0, 0.005], [100.0, 0.0], 0.005, True),
        ([100.0, 0.02], [100.0, 0.0], 0.02, False),
        ([math.nan, math.inf], [math.nan, math.inf], 0, True),
        ([math.nan], [1.0], math.inf, False),
        ([math.inf, 2.0], [math.inf, 1.0], 1, False),
        ([[1.0]], [1.0], math.inf, False),
        ([], [], 0, True),
    ],
)
def test_difference(found, expected, largest, within):
    result = difference(np.array(found), np.array(expected))
    assert (result.largest, result.within()) == (largest, within)


def test_a_wrong_integer_is_worse_than_any_float_within_tolerance():
    assert worst([[1.00001], [10**9 + 1]], [[1.0], [10**9]]).integers
    assert not worst([[1]], [[1], [2]]).within()


def test_units():
    shown = [units.seconds(value) for value in (5e-10, 0.0009996, 0.01234, 4321)]
    assert shown == ["0.5 ns", "1 ms", "12.3 ms", "4,321 s"]
