"""Finding the best elements of a row, in order: top-k, and so every sort.

Elements become unsigned keys, the least for the best. A row is read a vector at a time, and only
keys that beat the worst one wanted so far join a short list. A full list is sorted and cut, which
raises the bar. Both sorts are stable and have no branch that depends on the keys' order.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ranvier.backends.llvm.body import Body
from ranvier.backends.llvm.codegen.values import Ptr, Vec
from ranvier.backends.llvm.family import Family
from ranvier.backends.llvm.loops import each_true, lane_bits
from ranvier.graph import dims
from ranvier.graph.dims import Condition, Dim
from ranvier.graph.types import DType, boolean, i32, integer_range, u8, u32, u64

# A list may run over by a vector and a tail, on the widest target.
_SPARE = 32
_MOST_COUNTED_VECTORS = 6
_DIGITS = 256
# The sample's size is whole vectors. What it keeps must fit the list of the fewest wanted.
_SAMPLE = 256
_SAMPLE_MARGIN = 6
_LEAST_SAMPLED = 64


def ranks(x: Vec, nan_is_least: bool = False) -> Vec:
    """Integers in the order of the elements. Both zeros are equal, and so are all NaNs."""
    if not x.is_float:
        return x.cast(u8) if x.dtype == boolean else x
    bits = x.bitcast(np.dtype(f"i{x.dtype.itemsize}"))
    least, most = integer_range(bits.dtype)
    return x.is_nan().select(least if nan_is_least else most, (bits < 0).select(least - bits, bits))


def keys_of(x: Vec) -> Vec:
    whole = ranks(x)
    keys = (integer_range(whole.dtype)[1] - whole).cast(np.dtype(f"u{whole.dtype.itemsize}"))
    return keys.cast(_key_type(x.dtype))


def _key_type(dtype: DType) -> DType:
    return u64 if dtype.itemsize == 8 else u32


def _capacity(length: Dim, wanted: Dim) -> Dim:
    return dims.minimum(length, 2 * wanted + _SPARE // 2)


class Shortlist:
    """Keys and their positions in the row, each in two arrays that sorting goes to and fro in."""

    @staticmethod
    def nbytes(dtype: DType, length: Dim, wanted: Dim) -> Dim:
        return 2 * (_capacity(length, wanted) + _SPARE) * (_key_type(dtype).itemsize + i32.itemsize)

    def __init__(self, memory: Ptr, dtype: DType, length: Dim, most_wanted: Dim) -> None:
        self._k = k = memory.k
        self._dtype, self._length, self._lanes = dtype, length, k.target.lanes(_key_type(dtype))
        if isinstance(length, int):
            self._lanes = min(self._lanes, 1 << max(length, 2).bit_length() - 1)
        self._longest = dims.range_of(_capacity(length, most_wanted))[1] + self._lanes
        self._room = k.let(_capacity(length, most_wanted) + _SPARE)
        self._keys = memory.of(_key_type(dtype))
        self._positions = (self._keys + 2 * self._room).of(i32)
        self._side, self._count = k.variable(k.index(0)), k.variable(k.index(0))

    def best(
        self, keys_at: Callable[[Dim, int], Vec], wanted: Dim, worst: Vec | None = None
    ) -> tuple[Ptr, Dim]:
        """The positions of the least keys, none over `worst`, and how many there are."""
        k, length = self._k, self._length
        worst = k.constant(-1, self._keys.dtype) if worst is None else worst
        is_worth_sampling = [wanted >= _LEAST_SAMPLED, length >= 4 * wanted, length >= 4 * _SAMPLE]
        if any(condition is False for condition in is_worth_sampling):
            self._select(keys_at, length, wanted, worst)
        else:
            self._select_by_sample(keys_at, wanted, worst, is_worth_sampling)
        return self._positions + k.symbol(self._side.value), k.symbol(self._count.value)

    def _select_by_sample(
        self,
        keys_at: Callable[[Dim, int], Vec],
        wanted: Dim,
        worst: Vec,
        conditions: Sequence[Condition | bool],
    ) -> None:
        """A sample sets the bar a little low, so that most rows take only one sort.

        The rounds share their code. The last has no such bar, and is needed if too few passed.
        """
        k, length = self._k, self._length
        sampling = k.variable(functools.reduce(Vec.__and__, map(k.holds, conditions)))
        bar = k.variable(worst)
        with k.forever() as finish_if:
            is_sample = sampling.value

            def either(in_sample: Dim, otherwise: Dim) -> Dim:
                return k.symbol(is_sample.select(k.index(in_sample), k.index(otherwise)))

            share = wanted * (_SAMPLE * 5 // 4) // dims.maximum(length, 1) + _SAMPLE_MARGIN
            step, asked = either(length // _SAMPLE, 1), either(share, wanted)
            self._select(
                lambda start, lanes: keys_at(start * step, lanes),
                either(_SAMPLE, length),
                asked,
                bar.value,
            )
            has_enough = self._count.value >= k.index(asked)
            finish_if(~is_sample & (has_enough | bar.value.compare("==", worst)))
            bar.value = worst
            with k.when(is_sample & has_enough):
                bar.value = self._last()
            sampling.value = False

    def _last(self) -> Vec:
        return (self._keys + self._k.symbol(self._side.value + self._count.value - 1)).load()

    def _select(
        self, keys_at: Callable[[Dim, int], Vec], length: Dim, wanted: Dim, worst: Vec
    ) -> None:
        k, lanes, count = self._k, self._lanes, self._count
        read, count.value = k.variable(k.index(0)), 0
        bar = k.variable(worst)
        with k.forever() as finish_if:
            with k.forever() as pause_if:
                start = k.symbol(read.value)
                is_full = count.value >= k.index(_capacity(length, wanted))
                pause_if(is_full | k.holds(start + lanes > length))
                self._admit(keys_at(start, lanes), start, bar.value)
                read.value = read.value + lanes
            start = k.symbol(read.value)
            with k.when(start + lanes > length), k.loop(start, length) as position:
                key = keys_at(position, 1)
                self._append(key, k.index(position), key <= bar.value)
                read.value = read.value + 1
            self._sort()
            count.value = count.value.minimum(k.index(wanted))
            finish_if(read.value >= k.index(length))
            # A later element must be strictly better than the last one kept.
            last = self._last()
            finish_if(last.compare("==", 0))
            bar.value = last - 1

    def _admit(self, keys: Vec, start: Dim, bar: Vec) -> None:
        k, passing = self._k, lane_bits(keys <= bar)
        with k.when(passing.compare("!=", 0)):
            end, all_pass = self._end(), passing.compare("==", (1 << keys.lanes) - 1)
            # Each key that stays moves down from here, over those that do not.
            (self._keys + end).store(keys)
            with k.when(all_pass):
                numbers = k.vector(np.arange(keys.lanes, dtype=i32))
                (self._positions + end).store(numbers + k.index(start).cast(i32))
                self._count.value = self._count.value + keys.lanes
            with k.when(~all_pass), each_true(passing) as lane:
                self._append((self._keys + end + lane).load(), k.index(start + lane), k.holds(True))

    def _append(self, key: Vec, position: Vec, stays: Vec) -> None:
        end = self._end()
        (self._keys + end).store(key)
        (self._positions + end).store(position.cast(i32))
        self._count.value = self._count.value + stays.cast(self._k.word)

    def _end(self) -> Dim:
        return self._k.symbol(self._side.value + self._count.value)

    def _sort(self) -> None:
        k, few = self._k, _MOST_COUNTED_VECTORS * self._lanes
        count = k.symbol(self._count.value)
        with k.when(True if self._longest <= few else count <= few):
            self._sort_by_counting(count)
        if self._longest > few:
            with k.when(count > few), k.loop(0, 8 * self._dtype.itemsize, 8) as shift:
                self._sort_by_digit(count, k.index(shift).cast(self._keys.dtype))

    def _sort_by_counting(self, count: Dim) -> None:
        """An element's place is the number of those that precede it."""
        k, lanes, here = self._k, self._lanes, self._k.symbol(self._side.value)
        whole = np.dtype(f"i{self._keys.dtype.itemsize}")
        places = k.stack(whole, lanes)
        with k.loop(0, count, lanes) as start:
            keys = (self._keys + here + start).load(lanes)
            own = k.vector(np.arange(lanes, dtype=whole)) + k.index(start).cast(whole)
            before = k.variable(own.like(0))
            with k.loop(0, count, runs=True) as other:
                key, is_earlier = (
                    (self._keys + here + other).load(),
                    own > k.index(other).cast(whole),
                )
                precedes = (keys > key) | (is_earlier & keys.compare("==", key))
                before.value = precedes.select(before.value + 1, before.value)
            places.store(before.value)
            with k.loop(0, dims.minimum(lanes, count - start), runs=True) as lane:
                self._move(here, start + lane, k.symbol((places + lane).load()))
        self._side.value = k.index(self._room - here)

    def _sort_by_digit(self, count: Dim, shift: Vec) -> None:
        k, here, tallies = self._k, self._k.symbol(self._side.value), self._k.stack(i32, _DIGITS)

        def tally(number: Dim) -> Ptr:
            return tallies + k.symbol((self._keys + here + number).load() >> shift & _DIGITS - 1)

        with k.loop(0, _DIGITS, lanes := k.target.lanes(i32)) as digit:
            (tallies + digit).store(k.constant(0, i32, lanes))
        with k.loop(0, count, runs=True) as number:
            counter = tally(number)
            counter.store(counter.load() + 1)
        with k.when(tally(0).load() < k.index(count).cast(i32)):
            total = k.variable(k.constant(0, i32))
            with k.loop(0, _DIGITS) as digit:
                alike = (tallies + digit).load()
                (tallies + digit).store(total.value)
                total.value = total.value + alike
            with k.loop(0, count, runs=True) as number:
                counter = tally(number)
                place = counter.load()
                counter.store(place + 1)
                self._move(here, number, k.symbol(place))
            self._side.value = k.index(self._room - here)

    def _move(self, side: Dim, old: Dim, new: Dim) -> None:
        for array in (self._keys, self._positions):
            (array + (self._room - side + new)).store((array + (side + old)).load())


@dataclass(frozen=True)
class TopK(Family):
    """The slots hold the rows, the values, the positions, and the scratch."""

    dtype: DType
    rows: Dim
    columns: Dim
    k: Dim

    @property
    def work(self) -> Dim:
        return self.rows

    @property
    def scratch(self) -> Dim:
        return Shortlist.nbytes(self.dtype, self.columns, self.k)

    def emit(self, body: Body) -> None:
        k = body.k
        shortlist = Shortlist(body.scratch(4, self.scratch), self.dtype, self.columns, self.k)
        with k.loop(body.begin, body.end, runs=True) as row:
            x = body.pointer(1, self.dtype) + row * self.columns
            best, _ = shortlist.best(lambda start, lanes: keys_of((x + start).load(lanes)), self.k)
            with k.loop(0, self.k) as place:
                position, result = (best + place).load(), row * self.k + place
                (body.pointer(2, self.dtype) + result).store((x + k.symbol(position)).load())
                (body.pointer(3, i32) + result).store(position)
