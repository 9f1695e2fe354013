"""Vectors of any length and type, held in whole HVX registers.

LLVM's Hexagon back end is sound on integer vectors of exactly one register. Others it takes apart
byte by byte, or it stops the process. So it is never shown one: a vector is a list of registers,
and the lanes past its end hold anything.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from llvmlite import ir

from ranvier.backends.llvm.codegen.instructions import POINTER

if TYPE_CHECKING:
    from ranvier.backends.llvm.codegen.kernel import Kernel

BYTES = 128
BIT, BYTE, WORD = ir.IntType(1), ir.IntType(8), ir.IntType(32)
WORDS, PAIR = ir.VectorType(WORD, 32), ir.VectorType(WORD, 64)
_FLAGS = ir.VectorType(BIT, BYTES)
# A shuffle of more pieces than this in one register goes through memory.
_MOST_RUNS = 8
_UNPACK = {
    (8, True): "vunpackb",
    (8, False): "vunpackub",
    (16, True): "vunpackh",
    (16, False): "vunpackuh",
}
_PACK = {16: "vpackeb", 32: "vpackeh"}


class Registers(NamedTuple):
    """Stands for an LLVM value of a vector type. A true boolean is a lane of `bits` ones."""

    type: Any
    parts: list[Any]
    bits: int
    # The value of every lane, if they are known to be the same.
    scalar: Any = None


def width(element: Any) -> int:
    """The bits that an element takes in memory."""
    if isinstance(element, ir.IntType):
        return max(int(element.width), 8)
    return 64 if isinstance(element, ir.DoubleType) else 32


def count_registers(lanes: int, bits: int) -> int:
    return -(-lanes * bits // (8 * BYTES))


@cache
def register_type(bits: int) -> Any:
    """HVX has no 64-bit lanes, so those are only carried, as words."""
    return WORDS if bits >= 32 else ir.VectorType(ir.IntType(bits), 8 * BYTES // bits)


class RegisterFile:
    """Moves `Registers` about: to and from memory, between widths, and between lanes."""

    def __init__(self, k: Kernel, llvm: Any) -> None:
        self._k, self._llvm = k, llvm

    def call(self, name: str, result: Any, *operands: Any) -> Any:
        module = self._k.module
        if name not in module.globals:
            ir.Function(module, ir.FunctionType(result, [x.type for x in operands]), name)
        return self._llvm.call(module.globals[name], operands)

    def hvx(self, instruction: str, *operands: Any, result: Any = WORDS) -> Any:
        """One instruction, on registers of any type and on words."""
        words = (self._as_operand(operand) for operand in operands)
        return self.call(f"llvm.hexagon.V6.{instruction}.128B", result, *words)

    def halves(self, instruction: str, *operands: Any) -> list[Any]:
        """An instruction that writes a pair of registers."""
        pair = self.hvx(instruction, *operands, result=PAIR)
        return [self.hvx(half, pair) for half in ("lo", "hi")]

    def join(self, type: Any, parts: Sequence[Any], bits: int = 0) -> Registers:
        bits = bits or width(type.element)
        used = parts[: count_registers(type.count, bits)]
        return Registers(type, [self._llvm.bitcast(p, register_type(bits)) for p in used], bits)

    def of(self, vector: Any) -> Registers:
        """The vector, which may be one of LLVM's constants."""
        if isinstance(vector, Registers):
            return vector
        type, lanes = vector.type, vector.constant
        if not isinstance(lanes, list):
            return self.repeat(ir.Constant(type.element, 0), type.count)
        if all(lane.constant == lanes[0].constant for lane in lanes):
            return self.repeat(lanes[0], type.count)
        numbers = _as_integers([lane.constant for lane in lanes], type.element)
        words = np.frombuffer(numbers.tobytes() + bytes(-numbers.nbytes % BYTES), np.int32)
        return self.join(type, [ir.Constant(WORDS, row.tolist()) for row in words.reshape(-1, 32)])

    def repeat(self, scalar: Any, lanes: int) -> Registers:
        type, bits, llvm = ir.VectorType(scalar.type, lanes), width(scalar.type), self._llvm
        if bits == 64:
            return self._from_lanes(type, lambda _: scalar)._replace(scalar=scalar)
        whole, empty = self._as_stored(scalar), ir.Constant(register_type(bits), ir.Undefined)
        zeros = ir.Constant(ir.VectorType(WORD, 8 * BYTES // bits), None)
        part = llvm.shuffle_vector(llvm.insert_element(empty, whole, WORD(0)), empty, zeros)
        return Registers(type, [part] * count_registers(lanes, bits), bits, scalar)

    def resize(self, x: Registers, bits: int, *, signed: bool = True) -> Registers:
        """The same lanes, extended or truncated. The result's `type` is the caller's to set."""
        while x.bits < bits:
            unpack = _UNPACK[x.bits, signed]
            halves = [half for part in x.parts for half in self.halves(unpack, part)]
            x = self.join(x.type, halves, 2 * x.bits)
        while x.bits > bits:
            pairs = itertools.zip_longest(x.parts[::2], x.parts[1::2], fillvalue=x.parts[-1])
            packed = [self.hvx(_PACK[x.bits], high, low) for low, high in pairs]
            x = self.join(x.type, packed, x.bits // 2)
        return x

    def load(self, address: Any, type: Any, alignment: int) -> Registers:
        """It reads whole registers, and so up to 127 bytes too many."""
        bits = width(type.element)
        places = (self._at(address, BYTES * i) for i in range(count_registers(type.count, bits)))
        parts = [self._llvm.load(at, align=alignment, typ=register_type(bits)) for at in places]
        return Registers(type, parts, bits)

    def store(self, x: Registers, address: Any, alignment: int, *, whole: bool = False) -> None:
        """`whole` says that there is room for the lanes past the end."""
        x = self.resize(x, width(x.type.element))
        for number, part in enumerate(x.parts):
            at = self._at(address, BYTES * number)
            rest = x.type.count * x.bits // 8 - BYTES * number
            if whole or rest >= BYTES:
                self._llvm.store(part, at, align=alignment)
            else:
                data = self._llvm.bitcast(part, register_type(8))
                operands = data, at, WORD(alignment), self._first_bytes(rest)
                self.call("llvm.masked.store.v128i8.p0", ir.VoidType(), *operands)

    def lanes_of(self, x: Registers) -> Callable[[Any], Any]:
        """A function from a lane's number, as a word, to its value."""
        if x.scalar is not None:
            return lambda _: x.scalar
        element, room = x.type.element, self._room(x.type)
        stored = BYTE if element == BIT else element
        self.store(x, room, BYTES, whole=True)

        def read(lane: Any) -> Any:
            value = self._llvm.load(self._llvm.gep(room, [lane], source_etype=stored), typ=stored)
            return self._llvm.trunc(value, BIT) if element == BIT else value

        return read

    def by_lane(self, type: Any, function: Callable[..., Any], *operands: Any) -> Registers:
        """What HVX has no instruction for, in a scalar loop. Scalar operands pass through."""
        readers = [self.lanes_of(self.of(x)) if is_vector(x) else None for x in operands]
        pairs = list(zip(readers, operands, strict=True))
        return self._from_lanes(
            type, lambda lane: function(*(read(lane) if read else x for read, x in pairs))
        )

    def shuffle(self, a: Registers, b: Registers, picked: Sequence[int]) -> Registers:
        type, count = ir.VectorType(a.type.element, len(picked)), a.type.count
        if a.scalar is not None and max(picked) < count:
            return self.repeat(a.scalar, len(picked))
        sources, lanes = (a, self.resize(b, a.bits)), 8 * BYTES // a.bits

        def origin(place: int) -> tuple[int, int, int]:
            """The operand, its register, and by how many lanes to rotate that."""
            operand, lane = divmod(picked[place], count)
            if sources[operand].scalar is not None:
                return operand, 0, 0
            return operand, lane // lanes, (lane - place) % lanes

        # For each register of the result, where each run of lanes comes from and starts.
        registers = []
        for first in range(0, len(picked), lanes):
            groups = itertools.groupby(range(first, min(first + lanes, len(picked))), origin)
            registers.append([(source, next(places) - first) for source, places in groups])
        if max(map(len, registers)) > _MOST_RUNS:
            return self._shuffle_in_memory(type, sources, picked)
        parts: list[Any] = []
        for runs in registers:
            for (operand, number, rotation), start in runs:
                part = sources[operand].parts[number]
                part = self.hvx("vror", part, rotation * a.bits // 8) if rotation else part
                if start:
                    earlier = self._first_bytes(start * a.bits // 8)
                    part = self.hvx("vmux", earlier, parts.pop(), part)
                parts.append(part)
        return self.join(type, parts, a.bits)

    def _shuffle_in_memory(
        self, type: Any, sources: Sequence[Registers], picked: Sequence[int]
    ) -> Registers:
        count, room = sources[0].type.count, self._room(type)
        readers = [self.lanes_of(source) for source in sources]
        for place, lane in enumerate(picked):
            self._put(room, WORD(place), readers[lane // count](WORD(lane % count)))
        return self.load(room, type, BYTES)

    def _from_lanes(self, type: Any, value_at: Callable[[Any], Any]) -> Registers:
        room = self._room(type)
        with self._k.loop(0, type.count) as counter:
            lane = self._k.index(counter).llvm
            self._put(room, lane, value_at(lane))
        return self.load(room, type, BYTES)

    def _put(self, room: Any, lane: Any, value: Any) -> None:
        stored = self._as_stored(value)
        self._llvm.store(stored, self._llvm.gep(room, [lane], source_etype=stored.type))

    def _room(self, type: Any) -> Any:
        room = self._k.allocate(BYTE, BYTES * count_registers(type.count, width(type.element)))
        room.align = BYTES
        return room

    def _first_bytes(self, count: int) -> Any:
        return self.hvx("pred.scalar2", count, result=_FLAGS)

    def _at(self, address: Any, offset: int) -> Any:
        assert address.type == POINTER
        return self._llvm.gep(address, [WORD(offset)], source_etype=BYTE) if offset else address

    def _as_stored(self, scalar: Any) -> Any:
        if scalar.type == BIT:
            return self._llvm.sext(scalar, BYTE)
        return self._llvm.bitcast(scalar, ir.IntType(width(scalar.type)))

    def _as_operand(self, operand: Any) -> Any:
        if isinstance(operand, int):
            return WORD(operand)
        is_register = is_vector(operand) and operand.type not in (PAIR, _FLAGS)
        return self._llvm.bitcast(operand, WORDS) if is_register else operand


def is_vector(value: Any) -> bool:
    return isinstance(value.type, ir.VectorType)


def _as_integers(numbers: list[Any], element: Any) -> Any:
    nbytes = width(element) // 8
    if element == BIT:
        return -np.array(numbers, np.int8)
    return np.array(numbers, f"{'u' if isinstance(element, ir.IntType) else 'f'}{nbytes}")
