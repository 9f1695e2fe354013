"""Float sums whose error does not grow with their length.

A small term added to a large total loses its low bits, so terms meet each other first, a block at
a time. Each block then joins a total in memory by Kahan's method, which keeps what the addition
lost for the next one. A sum that fits one block never leaves its register.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ranvier.backends.llvm.codegen.kernel import Variable
from ranvier.backends.llvm.codegen.values import Ptr, Vec
from ranvier.graph import dims
from ranvier.graph.dims import Dim

# Equal terms are the worst case, and this many of them are off by at most 3e-5 in float32.
PRODUCTS_PER_BLOCK = 2048


class LongSums:
    """Watches over registers to each of which at most `terms` terms are added."""

    def __init__(
        self, registers: Sequence[Variable], terms: Dim, block: int = PRODUCTS_PER_BLOCK
    ) -> None:
        self._registers, self._block, self._model = registers, block, registers[0].value
        self._is_short = not self._model.is_float or (terms <= block) is True
        if self._is_short:
            return
        k, size = self._model.k, len(registers) * self._model.lanes
        self._pending, self._has_totals = k.variable(k.index(0)), k.variable(k.holds(False))
        self._blocks, self._totals, self._lost = (
            k.stack(self._model.dtype, size) for _ in range(3)
        )

    @contextmanager
    def blocks(self, extent: Dim, per_term: int = 1) -> Iterator[tuple[Dim, Dim]]:
        """A loop over an axis, as (first, count), that makes room before each part."""
        if self._is_short:
            yield 0, extent
            return
        k, length = self._model.k, self._block * per_term
        with k.loop(0, extent, length) as first:
            count = k.let(dims.minimum(extent - first, length))
            self.make_room(dims.ceil_divide(count, per_term))
            yield first, count

    def make_room(self, terms: Dim) -> None:
        """Put the registers' sums away, unless their block can take this many more terms."""
        if self._is_short:
            return
        k = self._model.k
        with k.when(self._pending.value + k.index(terms) > self._block):
            for offset in self._through_memory():
                total, addend = self._earlier(self._totals + offset), self._addend(offset)
                new = total + addend
                (self._totals + offset).store(new)
                (self._lost + offset).store((abs(new) < math.inf).select(addend - (new - total), 0))
            for register in self._registers:
                register.value = 0
            self._pending.value, self._has_totals.value = 0, True
        self._pending.value = self._pending.value + k.index(terms)

    def finish(self) -> None:
        """Leave the whole sums in the registers."""
        if self._is_short:
            return
        lanes = self._model.lanes
        with self._model.k.when(self._has_totals.value):
            for offset in self._through_memory():
                whole = (self._totals + offset).load(lanes) + self._addend(offset)
                (self._blocks + offset).store(whole)
            for number, register in enumerate(self._registers):
                register.value = (self._blocks + number * lanes).load(lanes)

    def _through_memory(self) -> Iterator[Dim]:
        """Store the registers and loop over them, which is less code than a copy for each."""
        lanes = self._model.lanes
        for number, register in enumerate(self._registers):
            (self._blocks + number * lanes).store(register.value)
        with self._model.k.loop(0, len(self._registers) * lanes, lanes) as offset:
            yield offset

    def _addend(self, offset: Dim) -> Vec:
        return (self._blocks + offset).load(self._model.lanes) + self._earlier(self._lost + offset)

    def _earlier(self, place: Ptr) -> Vec:
        return self._has_totals.value.select(place.load(self._model.lanes), 0)
