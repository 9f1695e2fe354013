"""Operators whose steps depend on one another. Their operands are dense, in slots from 1."""

from __future__ import annotations

from dataclasses import dataclass

from ranvier.backends.llvm import arithmetic
from ranvier.backends.llvm.body import Body
from ranvier.backends.llvm.codegen.values import Ptr
from ranvier.backends.llvm.family import Family
from ranvier.backends.llvm.loops import each_true, lane_bits, sweep
from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.graph.facts import Facts
from ranvier.graph.types import DType, TensorType, boolean, i32
from ranvier.schedule.views import MachineOp

_CHAINS = 4
_FLAGS_AT_ONCE = 64


@dataclass(frozen=True)
class Accumulate(Family):
    combine: str
    dtype: DType
    outer: Dim
    length: Dim
    inner: Dim

    @property
    def work(self) -> Dim:
        return self.outer

    def emit(self, body: Body) -> None:
        k, lanes, size = body.k, body.k.target.lanes(self.dtype), self.length * self.inner
        x, out = body.pointer(1, self.dtype), body.pointer(2, self.dtype)
        if dims.typical(self.inner) > _CHAINS * lanes:
            with k.loop(body.begin, body.end, runs=True) as block:
                self._add_rows(x + block * size, out + block * size)
            return
        # Each step waits for the one before, so several blocks go side by side.
        for first, count in sweep(k, body.end - body.begin, _CHAINS):
            for start, width in sweep(k, self.inner, lanes):
                places = [(body.begin + first + i) * size + start for i in range(count)]
                totals = [k.variable((x + place).load(width)) for place in places]
                for place, total in zip(places, totals, strict=True):
                    (out + place).store(total.value)
                with k.loop(1, self.length) as step:
                    for place, total in zip(places, totals, strict=True):
                        term = (x + (place + step * self.inner)).load(width)
                        total.value = arithmetic.combine(self.combine, total.value, term)
                        (out + (place + step * self.inner)).store(total.value)

    def _add_rows(self, x: Ptr, out: Ptr) -> None:
        """Long rows are read in order, and each takes the totals from the one before."""
        k, lanes = x.k, x.k.target.lanes(self.dtype)
        for start, width in sweep(k, self.inner, lanes):
            (out + start).store((x + start).load(width))
        with k.loop(1, self.length) as step:
            for start, width in sweep(k, self.inner, lanes):
                place = step * self.inner + start
                total, term = (out + (place - self.inner)).load(width), (x + place).load(width)
                (out + place).store(arithmetic.combine(self.combine, total, term))


@dataclass(frozen=True)
class Scatter(Family):
    """The slots hold the indices, the updates, and the result, which starts as a copy."""

    combine: str
    dtype: DType
    index_type: DType
    extent: Dim
    updates: Dim
    row: Dim

    def emit(self, body: Body) -> None:
        k = body.k
        with k.loop(0, self.updates) as update:
            given = (body.pointer(1, self.index_type) + update).load()
            index = k.symbol(body.checked(given, self.extent))
            for start, lanes in sweep(k, self.row, k.target.lanes(self.dtype)):
                new = (body.pointer(2, self.dtype) + (update * self.row + start)).load(lanes)
                place = body.pointer(3, self.dtype) + (index * self.row + start)
                if self.combine != "replace":
                    new = arithmetic.combine(self.combine, place.load(lanes), new)
                place.store(new)


@dataclass(frozen=True)
class TruePositions(MachineOp):
    """How often a boolean vector is true, and where: in order, and followed by anything."""

    def infer(self, facts: Facts, mask: TensorType) -> tuple[TensorType, TensorType]:
        return TensorType(i32, (1,)), mask.with_dtype(i32)


@dataclass(frozen=True)
class Compact(Family):
    """The kernel of `TruePositions`."""

    length: Dim

    def emit(self, body: Body) -> None:
        k, found = body.k, body.pointer(3, i32)
        count = k.variable(k.index(0))
        for start, lanes in sweep(k, self.length, _FLAGS_AT_ONCE):
            with each_true(lane_bits((body.pointer(1, boolean) + start).load(lanes))) as lane:
                (found + k.symbol(count.value)).store(k.index(start + lane).cast(i32))
                count.value = count.value + 1
        body.pointer(2, i32).store(count.value.cast(i32))
