"""Deals the channels of vectors of bytes out to four vectors of sums, and gathers them again.

No channel leaves its 128 bits, which is where shuffling and packing take one quick instruction.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ranvier.backends.llvm.codegen.values import Vec, concatenate
from ranvier.graph.types import i16

SEGMENT_BYTES = 16


def quad_order(channels: int) -> list[int]:
    """The channel in each lane of the four vectors of sums."""
    return [*map(int, np.arange(channels).reshape(-1, 4, 4).swapaxes(0, 1).flat)]


def interleave(members: Sequence[Vec]) -> list[Vec]:
    """Four operands of `dot`, in which each group has one channel of all four members."""
    upper, lower = _zipped(*members[:2]), _zipped(*members[2:])
    words = (_zipped(a.bitcast(i16), b.bitcast(i16)) for a, b in zip(upper, lower, strict=True))
    return [operand.bitcast(members[0].dtype) for pair in words for operand in pair]


def in_order(sums: Sequence[Vec]) -> Vec:
    joined = concatenate(sums)
    return joined.shuffle(np.argsort(quad_order(joined.lanes)).tolist())


def by_segment(first: Vec, second: Vec) -> Vec:
    """One vector that has 128 bits of each in turn."""
    size = SEGMENT_BYTES // first.dtype.itemsize
    order = np.arange(2 * first.lanes).reshape(2, -1, size).swapaxes(0, 1)
    return first.shuffle(map(int, order.flat), second)


def _zipped(a: Vec, b: Vec) -> list[Vec]:
    """The lanes of both in turn, from the lower half of each 128 bits and then from the upper."""
    half = SEGMENT_BYTES // a.dtype.itemsize // 2
    order = np.arange(2 * a.lanes).reshape(2, -1, 2, half).transpose(2, 1, 3, 0)
    return [a.shuffle(map(int, picked.flat), b) for picked in order]
