"""The time, as generated code reads it."""

from __future__ import annotations

from ranvier.backends.llvm.codegen.values import Ptr, Vec
from ranvier.graph.types import i64, u8

_CLOCK_MONOTONIC = 1


class Clock:
    """`slot` holds the address of C's `clock_gettime`."""

    def __init__(self, slot: Ptr) -> None:
        self._slot, self._time = slot, slot.k.stack(i64, 2)

    def nanoseconds(self) -> Vec:
        self._slot.k.call(self._slot.load_pointer(u8), _CLOCK_MONOTONIC, self._time)
        return self._time.load() * 1_000_000_000 + (self._time + 1).load()
