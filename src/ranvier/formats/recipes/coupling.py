"""The probabilities of classes, from those of each pair's first class beating its second.

This is the second method of Wu, Lin and Weng (2004), which LIBSVM uses: minimise `p Q p`, one class
at a time. It stops well short of the minimum, so results depend on stopping where LIBSVM does.
"""

from __future__ import annotations

import numpy as np

from ranvier.formats.recipes.control import loop, scan
from ranvier.graph.builder import Builder
from ranvier.graph.types import i32
from ranvier.ops.tensor import Tensor

_MOST_SWEEPS = 100
_TOLERANCE = 0.005


def coupled(wins: Tensor, classes: int) -> Tensor:
    """`wins` has a row for each item, and a column for each pair in the upper triangle."""
    # Items run along the last axis, so that vectors span them.
    first, second = np.triu_indices(classes, 1)
    pairs = np.zeros((classes, classes), i32)
    pairs[first, second] = pairs[second, first] = np.arange(len(first))
    won, each = wins.transpose(1, 0).gather(pairs, 0), np.arange(classes)
    is_earlier, is_same = (
        wins.like(mask[:, :, None], mask.dtype)
        for mask in (each[:, None] < each, each[:, None] == each)
    )
    lost = (1 - won).where(is_earlier, won).where(~is_same, 0)
    diagonal = (lost * lost).reduce("add", [1])
    q = diagonal.where(is_same, (won - 1) * won)
    start = wins.like(1 / classes).broadcast_to(classes, wins.shape[0])

    def measure(p: Tensor, q: Tensor) -> list[Tensor]:
        """`Q p`, `p Q p`, and whether each item is still too far from the minimum."""
        qp = (q * p).reduce("add", [1], keep=False)
        pqp = (p * qp).reduce("add", [0], keep=False)
        error = (qp - pqp).unary("abs").reduce("max", [0], keep=False)
        return [qp, pqp, error.compare(">=", _TOLERANCE / classes).cast(i32)]

    def goes_on(_: Builder, state: list[Tensor]) -> list[Tensor]:
        count, is_far = state[0], state[4]
        return [count.compare("<", _MOST_SWEEPS) & is_far.reduce("add", [0], False).compare(">", 0)]

    def improve(_: Builder, state: list[Tensor]) -> list[Tensor]:
        p, qp, pqp, number, row = state
        own, slope = row.gather(number, 0), qp.gather(number, 0)
        change = (pqp - slope) / own
        scale = 1 + change
        p = (p + change).where(number.compare("==", each[:, None]), p)
        pqp = (pqp + change * (change * own + 2 * slope)) / scale / scale
        return [p / scale, (qp + change * row) / scale, pqp]

    def sweep(_: Builder, state: list[Tensor]) -> list[Tensor]:
        count, p, qp, pqp, is_far, q = state
        better = scan(improve, classes, [p, qp, pqp], [count.like(each), q], [])[0]
        p = better.where(is_far.compare(">", 0), p)
        return [count + 1, p, *measure(p, q), q]

    return loop(goes_on, sweep, [wins.like(0, i32), start, *measure(start, q), q])[1].transpose(
        1, 0
    )
