"""How a kernel reads its arguments, and computes the expressions fused into it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ranvier.backends.llvm import arithmetic
from ranvier.backends.llvm.arithmetic import Element
from ranvier.backends.llvm.codegen import narrow_floats
from ranvier.backends.llvm.codegen.kernel import Kernel
from ranvier.backends.llvm.codegen.values import Ptr, Vec, concatenate
from ranvier.backends.llvm.loops import sweep
from ranvier.graph import dims
from ranvier.graph.dims import Dim, Expr
from ranvier.graph.types import DType, boolean, f32, i32, i64, integer_range, u8, u32, u64
from ranvier.schedule.expression import Access, AnchorResult, Apply, Expression, Immediate, Load
from ranvier.schedule.views import dot

# A launch that may meet an index out of range has the address of the fault flag here.
FAULT_SLOT = 0
_MOST_ROWS_TOGETHER = 4

Place = Sequence[Dim]


class Tile(NamedTuple):
    """Rows of an anchor's results. Each runs along the last axis from its `place`."""

    rows: Dim
    columns: Dim
    dtype: DType
    place: Callable[[Dim], Place]
    # The results from a row and a column on, in this many lanes.
    fetch: Callable[[Dim, Dim, int], Vec]

    @classmethod
    def stored(cls, start: Ptr, rows: int, columns: Dim, place: Callable[[Dim], Place]) -> Tile:
        def fetch(row: Dim, column: Dim, lanes: int) -> Vec:
            return (start + (row * columns + column)).load(lanes)

        return cls(rows, columns, start.dtype, place, fetch)


class Body:
    """The inside of a kernel: its range, its arguments, and access to its tensors."""

    def __init__(self, k: Kernel, symbols: Sequence[str], work: Dim, granule: int) -> None:
        self.k = k
        self._addresses: dict[int, Ptr] = {}
        for position, name in enumerate(symbols):
            k.bind(name, (k.words + (-1 - position)).load())
        most = dims.range_of(work)[1]
        whole = most <= granule
        self.begin: Dim = 0 if whole else k.symbol(k.integers[0], 0, most)
        self.end: Dim = work if whole else k.symbol(k.integers[1], 1, most)
        self.share = k.symbol(k.integers[2])

    def pointer(self, slot: int, dtype: DType) -> Ptr:
        """Narrow floats, and types that are only moved, are addressed as their bits."""
        if slot not in self._addresses:
            with self.k.at_entry():
                self._addresses[slot] = (self.k.words + slot).load_pointer(u8)
        native = dtype.kind in "biuf" and not narrow_floats.is_narrow(dtype)
        return self._addresses[slot].of(dtype if native else narrow_floats.bits_type(dtype))

    def scratch(self, slot: int, nbytes: Dim) -> Ptr:
        """This thread's part of working memory that has so many bytes for each."""
        return self.pointer(slot, u8) + self.k.let(self.share * nbytes)

    def at(self, access: Access, place: Place) -> Ptr:
        start = self.pointer(access.slot, access.dtype).aligned_to(access.alignment)
        start += dot(access.strides, place)
        # The lanes of a gather then share all but one term of their addresses.
        return start.worked_out() + self._looked_up(access, place) if access.lookups else start

    def load(self, access: Access, place: Place, axis: int, lanes: int) -> Vec:
        """Neighbours along the axis, or one lane if they are all the same."""
        if lanes > 1 and access.is_scattered(axis):
            return self._gather(access, place, axis, lanes)
        step = access.strides[axis] if lanes > 1 else 0
        if not access.counts:
            return self.at(access, place).load(lanes if step else 1)
        offset = dot(access.strides, place) + self._looked_up(access, place)
        first = (self.k.words + access.slot).load() + self.k.index(offset)
        whole = i64 if access.dtype.itemsize == 8 else i32
        count = first.cast(whole)
        if step:
            stride = self.k.index(step).cast(whole)
            count = count + self.k.vector(np.arange(lanes, dtype=whole)) * stride
        if narrow_floats.is_narrow(access.dtype):
            return narrow_floats.narrow(count.cast(f32), access.dtype)
        return count.cast(access.dtype)

    def compute(
        self,
        expression: Expression,
        places: Sequence[Place],
        axis: int,
        lanes: int,
        anchor: Vec | None = None,
    ) -> Vec:
        """The expression for `lanes` neighbours along the axis from each place, as one vector."""
        values: list[Element] = []
        for step in expression.steps:
            constant = None
            match step:
                case Load(access):
                    parts = [self.load(access, place, axis, lanes) for place in places]
                    parts = [part.splat(lanes) for part in parts] if len(parts) > 1 else parts
                    value = _decoded(concatenate(parts), step.dtype)
                case Immediate(data, dtype):
                    narrow = narrow_floats.is_narrow(dtype)
                    constant = np.frombuffer(data, dtype).astype(f32 if narrow else dtype).item()
                    value = self.k.constant(constant, f32 if narrow else dtype)
                case AnchorResult():
                    assert anchor is not None
                    value = anchor
                case Apply(table=int(slot)):
                    value = self._look_up(slot, step.dtype, values[step.operands[0]])
                case Apply(op, operands, dtype):
                    value = arithmetic.apply(op, [values[i] for i in operands], dtype)
            values.append(Element(value, step.dtype, constant))
        return values[-1].exact.splat(len(places) * lanes)

    def write(
        self,
        expression: Expression,
        place: Place,
        axis: int,
        lanes: int,
        anchor: Vec | None = None,
    ) -> None:
        """Compute the expression, and store it at its destination."""
        destination = expression.destination
        assert destination is not None
        if lanes > 1 and not self.k.target.has_vectors_of(expression.dtypes):
            self._write_by_lane(expression, place, axis, lanes, anchor)
            return
        result = self.stored_form(expression, place, axis, lanes, anchor)
        self._store(destination, place, axis, result)

    def stored_form(
        self,
        expression: Expression,
        place: Place,
        axis: int,
        lanes: int,
        anchor: Vec | None = None,
    ) -> Vec:
        """The expression's result as its destination holds it."""
        destination, first = expression.destination, expression.steps[0]
        assert destination is not None
        if len(expression.steps) == 1 and isinstance(first, Load):
            return self.load(first.access, place, axis, lanes).splat(lanes)
        if len(expression.steps) == 1 and isinstance(first, Immediate):
            number, stored = int.from_bytes(first.data, "little"), self.at(destination, place).dtype
            bits = self.k.constant(number, narrow_floats.bits_type(stored), lanes)
            return bits.cast(boolean) if stored == boolean else bits.bitcast(stored)
        return _encoded(self.compute(expression, [place], axis, lanes, anchor), expression)

    def defers(self, expression: Expression) -> bool:
        """Whether an epilogue is better left to `write_tile` than written out for each vector."""
        return expression.is_heavy and self.k.target.side_by_side > 1

    def write_tile(self, expression: Expression, tile: Tile) -> None:
        """`write` for anchor results that wait in memory, in a loop over a few vectors at once.

        That is less code than a copy of the expression for each vector, and hides its latency.
        """
        k = self.k
        # The rest of a symbolic number of columns goes one by one, so it should be short.
        is_wide = expression.is_heavy and not isinstance(tile.columns, Expr)
        most = (k.target.side_by_side if is_wide else 1) * k.target.lanes(tile.dtype)
        most = most if k.target.has_vectors_of(expression.dtypes) else 1
        together = min(max(most // max(dims.typical(tile.columns), 1), 1), _MOST_ROWS_TOGETHER)
        for first, count in sweep(k, tile.rows, together):
            rows = [first + i for i in range(count)]
            starts = [*map(tile.place, rows)]
            for column, lanes in sweep(k, tile.columns, most):
                anchor = concatenate([tile.fetch(row, column, lanes) for row in rows])
                places = [[*start[:-1], start[-1] + column] for start in starts]
                self.write_rows(expression, places, anchor)

    def write_rows(self, expression: Expression, places: Sequence[Place], anchor: Vec) -> None:
        """`write` along the last axis from several places, whose anchor results are one vector."""
        assert expression.destination is not None
        axis, lanes = len(places[0]) - 1, anchor.lanes // len(places)
        result = _encoded(self.compute(expression, places, axis, lanes, anchor), expression)
        for place, part in zip(places, result.split(lanes), strict=True):
            self._store(expression.destination, place, axis, part)

    def checked(self, index: Vec, extent: Dim) -> Vec:
        """Indices as words. One out of range raises the fault flag and becomes zero."""
        wrong = self._is_outside(index, extent)
        with self.k.when(self.k.target.any(wrong)):
            self.pointer(FAULT_SLOT, self.k.word).store(1)
        return wrong.select(0, index).cast(self.k.word)

    def _store(self, destination: Access, place: Place, axis: int, result: Vec) -> None:
        start, step = self.at(destination, place), destination.strides[axis]
        if result.lanes == 1 or step == 1:
            start.store(result)
        else:
            for lane in range(result.lanes):
                (start + lane * step).store(result.part(lane))

    def _write_by_lane(
        self,
        expression: Expression,
        place: Place,
        axis: int,
        lanes: int,
        anchor: Vec | None,
    ) -> None:
        spilled = None
        if anchor is not None:
            spilled = self.k.stack(anchor.dtype, lanes)
            spilled.store(anchor.splat(lanes))
        with self.k.loop(0, lanes) as lane:
            one = [*place[:axis], place[axis] + lane, *place[axis + 1 :]]
            self.write(expression, one, axis, 1, (spilled + lane).load() if spilled else None)

    def _looked_up(self, access: Access, place: Place) -> Dim:
        """The part of an offset that comes from data."""
        offset: Dim = 0
        for index, stride, extent in access.lookups:
            value = self.load(index, place, 0, 1)
            position = value if extent is None else self.checked(value, extent)
            offset = offset + self.k.symbol(position) * stride
        return offset

    def _gather(self, access: Access, place: Place, axis: int, lanes: int) -> Vec:
        step = access.strides[axis]
        if is_shuffled(access, axis):
            assert isinstance(step, int)
            return _load_spaced(self.at(access, place), step, lanes)
        is_checked = any(extent is not None for _, _, extent in access.lookups)
        if is_checked and not access.counts and self.k.target.shuffles_freely:
            return self._gather_checked(access, place, axis, lanes)
        if isinstance(step, int) or access.lookups:
            return self._gather_singly(access, place, axis, lanes)
        # An extent that might have been 1, and so broadcast, seldom is.
        k, start = self.k, self.at(access, place)
        found = k.variable(k.constant(0, start.dtype, lanes))
        with k.when(is_contiguous := k.holds(dims.equals(step, 1))):
            found.value = start.load(lanes)
        with k.when(~is_contiguous):
            found.value = self._gather_singly(access, place, axis, lanes)
        return found.value

    def _gather_singly(self, access: Access, place: Place, axis: int, lanes: int) -> Vec:
        places = ([*place[:axis], place[axis] + lane, *place[axis + 1 :]] for lane in range(lanes))
        return concatenate([self.load(access, one, axis, 1) for one in places])

    def _gather_checked(self, access: Access, place: Place, axis: int, lanes: int) -> Vec:
        """The indices are checked together, which spares a branch for each lane."""
        k, is_wrong = self.k, self.k.holds(False)
        for index, _, extent in access.lookups:
            if extent is not None:
                outside = self._is_outside(self.load(index, place, axis, lanes), extent)
                is_wrong = is_wrong | k.target.any(outside)
        found = k.variable(k.constant(0, self.pointer(access.slot, access.dtype).dtype, lanes))
        with k.when(is_wrong):
            self.pointer(FAULT_SLOT, k.word).store(1)
        with k.when(~is_wrong):
            trusted = tuple((index, stride, None) for index, stride, _ in access.lookups)
            found.value = self._gather_singly(access._replace(lookups=trusted), place, axis, lanes)
        return found.value

    def _is_outside(self, index: Vec, extent: Dim) -> Vec:
        """Taken as unsigned, a negative index is past any extent."""
        if index.dtype == i32 and self.k.word == i64:
            return index.cast(u32) >= self.k.index(dims.minimum(extent, 1 << 31)).cast(u32)
        wide = u64 if index.bits > 32 else np.dtype(f"u{self.k.word.itemsize}")
        return index.cast(wide) >= self.k.index(extent).cast(wide)

    def _look_up(self, slot: int, dtype: DType, x: Element) -> Vec:
        table = self.pointer(slot, dtype) + -integer_range(x.dtype)[0]
        return _decoded(self.k.target.look_up(table, x.exact), dtype)


def is_shuffled(access: Access, axis: int) -> bool:
    """Whether scattered neighbours are near enough to be loaded together, and then picked out."""
    return not access.lookups and access.strides[axis] in (-1, 2, 3, 4)


def _load_spaced(start: Ptr, step: int, lanes: int) -> Vec:
    """The last of several whole vectors overlaps the others, so that none reads past the end."""
    if step == -1:
        return (start + (1 - lanes)).load(lanes).shuffle(reversed(range(lanes)))
    last = (lanes - 1) * step + 1 - lanes
    whole = concatenate([(start + min(n * lanes, last)).load(lanes) for n in range(step)])
    overlap = (step - 1) * lanes - last
    return whole.shuffle(i + overlap * (i >= last) for i in range(0, lanes * step, step))


def _encoded(result: Vec, expression: Expression) -> Vec:
    dtype = expression.dtype
    return narrow_floats.narrow(result, dtype) if narrow_floats.is_narrow(dtype) else result


def _decoded(value: Vec, dtype: DType) -> Vec:
    return narrow_floats.widen(value, dtype) if narrow_floats.is_narrow(dtype) else value
