"""Gives each buffer its place, so that those which are never live together share memory."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ranvier.graph.deferred import LEAST_DEFERRED_BYTES, Deferred, array_of, key_of
from ranvier.graph.types import Array, u8
from ranvier.native.frame import SLACK
from ranvier.schedule.statements import Block, Branch, Buffer, Storage, blocks_of, buffers_of

# Every buffer starts on a cache line or a vector, whichever is larger.
ALIGNMENT = 128
_STATEMENTS_PER_BUCKET = 32

Lifetimes = dict[Buffer, tuple[int, int]]


class Layout(NamedTuple):
    constants: Array
    # The constants that are left to a store, by their keys, in the order of their places.
    weights: dict[str, Array | Deferred]
    arena_bytes: int
    # The most that is ever live in the arena, which no plan could go under.
    peak_bytes: int
    growing_buffers: int


def lay_out(block: Block, outputs: Sequence[Buffer], has_store: bool = False) -> Layout:
    """Set every buffer's `place`."""
    lifetimes: Lifetimes = {}
    end = _trace(block, 0, lifetimes)
    for buffer in outputs:
        lifetimes[buffer] = lifetimes.get(buffer, (0, 0))[0], end
    weights = _set_weights_apart(lifetimes) if has_store else {}
    kinds: dict[Storage, Lifetimes] = {storage: {} for storage in Storage}
    for buffer, span in lifetimes.items():
        kinds[buffer.storage][buffer] = span
    growing = kinds[Storage.GROWING]
    # An output outlives the run, so it shares its number with no temporary.
    returned = [buffer for buffer in outputs if growing.pop(buffer, None)]
    temporaries = _number(growing)
    for place, buffer in enumerate(returned, temporaries):
        buffer.place = place
    live = np.zeros(end + 2, np.int64)
    for buffer, (first, last) in kinds[Storage.ARENA].items():
        live[[first, last + 1]] += buffer.nbytes, -buffer.nbytes
    return Layout(
        _gather_constants([*kinds[Storage.CONSTANT]]),
        weights,
        _pack(kinds[Storage.ARENA]),
        int(live.cumsum().max()),
        temporaries + len(returned),
    )


def _trace(block: Block, now: int, lifetimes: Lifetimes) -> int:
    """Record when each buffer is first and last used, and return the time after the block."""

    def touch(buffers: Sequence[Buffer], first: int, last: int) -> None:
        for buffer in buffers:
            lifetimes[buffer] = lifetimes.get(buffer, (first, last))[0], last

    for statement in block:
        start, inside = now, Lifetimes()
        for inner in blocks_of(statement):
            now = _trace(inner, now + 1, inside)
        for buffer, (first, last) in inside.items():
            # What a loop finds at its start, it needs again in the next iteration.
            repeats = buffer in lifetimes and not isinstance(statement, Branch)
            touch([buffer], first, now if repeats else last)
        touch(buffers_of(statement), start, now)
        now += 1
    return now


def _aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def _set_weights_apart(buffers: Iterable[Buffer]) -> dict[str, Array | Deferred]:
    weights: dict[str, Array | Deferred] = {}
    places: dict[str, int] = {}
    for buffer in buffers:
        if buffer.data is not None and buffer.nbytes >= LEAST_DEFERRED_BYTES:
            weights.setdefault(key := key_of(buffer.data), buffer.data)
            buffer.storage, buffer.place = Storage.WEIGHT, places.setdefault(key, len(places))
    return weights


def _gather_constants(buffers: Sequence[Buffer]) -> Array:
    total = 0
    for buffer in buffers:
        buffer.place, total = total, total + _aligned(buffer.nbytes)
    spare = np.zeros(total + SLACK + ALIGNMENT, u8)
    constants = spare[-spare.ctypes.data % ALIGNMENT :][: total + SLACK]
    for buffer in buffers:
        assert buffer.data is not None
        data = array_of(buffer.data)
        np.ndarray(data.shape, data.dtype, constants, buffer.place)[...] = data
    return constants


def _pack(lifetimes: Lifetimes) -> int:
    """Largest first, each in the lowest gap that is free for all of its life."""
    placed: dict[int, list[Buffer]] = defaultdict(list)
    total = 0
    for buffer in sorted(lifetimes, key=lambda b: -b.nbytes):
        first, last = lifetimes[buffer]
        buckets = range(first // _STATEMENTS_PER_BUCKET, last // _STATEMENTS_PER_BUCKET + 1)
        nearby = {other for bucket in buckets for other in placed[bucket]}
        rivals = (b for b in nearby if lifetimes[b][0] <= last and first <= lifetimes[b][1])
        buffer.place = 0
        for start, nbytes in sorted((b.place, b.nbytes) for b in rivals):
            if buffer.place + buffer.nbytes <= start:
                break
            buffer.place = max(buffer.place, start + _aligned(nbytes))
        for bucket in buckets:
            placed[bucket].append(buffer)
        total = max(total, buffer.place + buffer.nbytes)
    return total + SLACK


def _number(lifetimes: Lifetimes) -> int:
    """Number growing buffers, reusing the one freed last because it is still in cache."""
    busy: list[tuple[int, int]] = []
    free: list[int] = []
    count = 0
    for buffer, (first, last) in sorted(lifetimes.items(), key=lambda item: item[1]):
        while busy and busy[0][0] < first:
            free.append(heapq.heappop(busy)[1])
        buffer.place, count = (free.pop(), count) if free else (count, count + 1)
        heapq.heappush(busy, (last, buffer.place))
    return count
