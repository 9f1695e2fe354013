"""Loads, stores and whole expressions, at the coordinates of one element or of a quad.

WGSL addresses only words. A quad, which is four neighbours that start at a multiple of four, is
one load or store wherever it is known to be aligned. A lone element under 32 bits shares its word
with those of other threads, and is stored by an atomic exclusive-or of just its own bits.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from ranvier import ops
from ranvier.backends.wgsl import arithmetic
from ranvier.backends.wgsl.builder import FLOAT, INT, WIDE, WORD, Binding, Cells, Shader, Val
from ranvier.graph import dims
from ranvier.graph.deferred import LEAST_DEFERRED_BYTES
from ranvier.graph.dims import Dim
from ranvier.graph.errors import Error
from ranvier.graph.types import DType, boolean, f16, f64, i32, i64, integer_range
from ranvier.schedule.expression import Access, AnchorResult, Apply, Expression, Immediate, Load
from ranvier.schedule.statements import Address

QUAD = 4
# A coordinate for each axis, except those that stand still or are merged into an inner one.
Point: TypeAlias = dict[int, Val]


def is_multiple(dim: Dim, factor: int) -> bool:
    return dims.divisor(dim) % factor == 0


def unravel(number: Val, extents: Mapping[int, Dim]) -> Point:
    """The point with this number, counting in row-major order."""
    point = {}
    for position, (axis, extent) in reversed([*enumerate(extents.items())]):
        point[axis] = number % extent if position else number
        number = number // extent if position else number
    return point


class Memory:
    """A task's operands. `faults` says, by the slot of some indices, what a bad one means."""

    def __init__(
        self, shader: Shader, addresses: Sequence[Address], faults: Mapping[int, Error]
    ) -> None:
        self.shader, self._addresses, self._faults = shader, addresses, faults

    def load(self, access: Access, at: Point) -> Val:
        dtype = access.dtype
        if access.counts:
            count = self._offset(access, at) + self._addresses[access.slot].offset
            return arithmetic.cast(count, i32, dtype)
        words, position = self._cells(access, WORD), self._position(access, at)
        if dtype.itemsize == 8:
            halves = [self._bits(access, words, position + part) for part in (0, 4)]
            return self.shader.vector(halves)
        return _decoded(self._bits(access, words, position), dtype)

    def load_lanes(self, access: Access, at: Point, axis: int | None) -> list[Val]:
        """A quad along the axis, or without an axis one element."""
        if axis is None:
            return [self.load(access, at)]
        if all(strides[axis] == 0 for strides in access.layouts()):
            return [self.load(access, at)] * QUAD
        if not self.is_aligned(access, at, axis):
            return [self.load(access, at | {axis: at[axis] + lane}) for lane in range(QUAD)]
        size, packed = access.dtype.itemsize, self.load_packed(access, at)
        words = [packed] if size == 1 else [packed.lane(word) for word in range(size)]
        starts = (divmod(lane * size, 4) for lane in range(QUAD))
        return [_decoded(words[word] >> 8 * byte, access.dtype) for word, byte in starts]

    def load_packed(self, access: Access, at: Point) -> Val:
        """The words of an aligned quad."""
        size = access.dtype.itemsize
        cells = self._cells(access, _quad_type(size))
        return cells.at(self._position(access, at) // (QUAD * size)).get()

    def is_aligned(self, access: Access, at: Point, axis: int) -> bool:
        size = access.dtype.itemsize
        if access.counts or size > 4 or access.strides[axis] != 1 or access.is_scattered(axis):
            return False
        strides = [access.strides[other] for other in at if other != axis]
        strides += (stride for _, stride, _ in access.lookups)
        starts_well = is_multiple(self._addresses[access.slot].offset, QUAD * size)
        return starts_well and all(is_multiple(stride, QUAD) for stride in strides)

    def store(self, access: Access, at: Point, value: Val) -> None:
        size, position = access.dtype.itemsize, self._position(access, at)
        if size >= 4:
            words = self._cells(access, WORD, writes=True)
            parts = [value.lane(0), value.lane(1)] if size == 8 else [_encoded(value, access.dtype)]
            for number, part in enumerate(parts):
                words.at(position // 4 + number).set(part)
            return
        word = self._cells(access, "atomic<u32>", writes=True).at(position // 4).code
        shift, old = position % 4 * 8, self.shader.let(f"atomicLoad(&{word})", WORD)
        change = ((old >> shift) & (1 << 8 * size) - 1) ^ _encoded(value, access.dtype)
        self.shader.line(f"atomicXor(&{word}, {(change << shift).code});")

    def reload(self, access: Access, at: Point) -> Val:
        """An element that `store` may also write."""
        size, position = access.dtype.itemsize, self._position(access, at)
        if size < 4:
            word = self._cells(access, "atomic<u32>", writes=True).at(position // 4).code
            bits = self.shader.let(f"atomicLoad(&{word})", WORD) >> position % 4 * 8
            return _decoded(bits, access.dtype)
        words = self._cells(access, WORD, writes=True)
        parts = [words.at(position // 4 + number).get() for number in range(size // 4)]
        return self.shader.vector(parts) if size == 8 else _decoded(parts[0], access.dtype)

    def store_lanes(self, access: Access, at: Point, axis: int | None, lanes: list[Val]) -> None:
        if axis is None or not self.is_aligned(access, at, axis):
            for lane, value in enumerate(lanes):
                self.store(access, at if axis is None else at | {axis: at[axis] + lane}, value)
            return
        size = access.dtype.itemsize
        words = [self.shader.constant(0, WORD)] * size
        for lane, value in enumerate(lanes):
            word, byte = divmod(lane * size, 4)
            bits = _encoded(value, access.dtype)
            words[word] = words[word] | (bits << 8 * byte) if byte else bits
        cells = self._cells(access, _quad_type(size), writes=True)
        packed = words[0] if size == 1 else self.shader.vector(words)
        cells.at(self._position(access, at) // (QUAD * size)).set(packed)

    def evaluate(
        self, expression: Expression, at: Point, axis: int | None = None, anchor: Sequence[Val] = ()
    ) -> list[Val]:
        """The expression's result for each lane. It is stored, if it has a destination."""
        results: list[list[Val]] = []
        for step in expression.steps:
            match step:
                case Load(access):
                    results.append(self.load_lanes(access, at, axis))
                case Immediate(data, dtype):
                    value = np.frombuffer(data, i64 if dtype == f64 else dtype).item()
                    constant = arithmetic.number(self.shader, value, dtype)
                    results.append([constant] * (1 if axis is None else QUAD))
                case AnchorResult():
                    results.append([*anchor])
                case Apply(_, operands):
                    dtype = expression.steps[operands[0]].dtype
                    lanes = zip(*(results[operand] for operand in operands), strict=True)
                    results.append([self._apply(step, [*lane], dtype) for lane in lanes])
        if expression.destination:
            self.store_lanes(expression.destination, at, axis, results[-1])
        return results[-1]

    def checked(self, indices: Access, at: Point, extent: Dim | None) -> Val:
        """An index from data. One that is out of range fails the run, and counts as zero."""
        index = self.load(indices, at)
        low = arithmetic.low_word(index)
        if extent is None:
            return low.to(INT)
        is_inside = (low < extent) & index.lane(1).equals(0) if index.type == WIDE else low < extent
        self.shader.fail_unless(is_inside, self._faults[indices.slot])
        return low.to(INT).where(is_inside, 0)

    def _apply(self, step: Apply, operands: list[Val], dtype: DType) -> Val:
        if not isinstance(step.op, ops.Table):
            return arithmetic.apply(step.op, operands, dtype)
        assert step.table is not None
        entry = operands[0] - integer_range(dtype)[0]
        return self.load(Access(step.table, step.dtype, (1,)), {0: entry})

    def _offset(self, access: Access, at: Point) -> Val:
        offset = self.shader.constant(0)
        for axis, coordinate in at.items():
            offset = offset + coordinate * access.strides[axis]
        for indices, stride, extent in access.lookups:
            offset = offset + self.checked(indices, at, extent) * stride
        return offset

    def _position(self, access: Access, at: Point) -> Val:
        """In bytes, from the start of the binding."""
        buffer, start = address = self._addresses[access.slot]
        position = self._offset(access, at) * access.dtype.itemsize + start
        if buffer and _is_small_constant(address):
            return position + self.shader.uniform(buffer)
        return position

    def _cells(self, access: Access, element: str, *, writes: bool = False) -> Cells:
        address = self._addresses[access.slot]
        assert address.buffer is not None
        home = "constants" if _is_small_constant(address) else address.buffer
        return self.shader.bind(Binding(home, element, writes))

    def _bits(self, access: Access, words: Cells, position: Val) -> Val:
        """A word whose lowest bits are those at this position."""
        size = min(access.dtype.itemsize, 4)
        is_whole = is_multiple(self._addresses[access.slot].offset, size)
        word = words.at(position // 4).get()
        if size == 4 and is_whole:
            return word
        shift = position % 4 * 8
        if is_whole:
            return word >> shift
        # A bitcast of a slice of bytes may straddle two words.
        both = self.shader.vector([word, words.at((position + size - 1) // 4).get()])
        return self.shader.call("wide_shift_right", both, shift.to(WORD)).lane(0)


def _is_small_constant(address: Address) -> bool:
    buffer = address.buffer
    return buffer is not None and buffer.data is not None and buffer.nbytes < LEAST_DEFERRED_BYTES


def _quad_type(itemsize: int) -> str:
    return WORD if itemsize == 1 else f"vec{itemsize}<u32>"


def _decoded(bits: Val, dtype: DType) -> Val:
    if dtype == boolean:
        return (bits & 0xFF) > 0
    if dtype == f16:
        return bits.shader.call("half_to_float", bits)
    register = arithmetic.register(dtype)
    return (
        bits.bitcast(FLOAT) if register == FLOAT else arithmetic.wrapped(bits.to(register), dtype)
    )


def _encoded(value: Val, dtype: DType) -> Val:
    if dtype == f16:
        return value.shader.call("float_to_half", value)
    if value.type == FLOAT:
        return value.bitcast(WORD)
    return value.to(WORD) & (1 << 8 * dtype.itemsize) - 1 if dtype.itemsize < 4 else value.to(WORD)
