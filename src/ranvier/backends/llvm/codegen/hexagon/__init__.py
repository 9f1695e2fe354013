"""Qualcomm's Hexagon V66, with 128-byte HVX vectors. Floats and 64-bit integers are scalar."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from ranvier.backends.llvm.codegen.dots import Dot
from ranvier.backends.llvm.codegen.hexagon.builder import HvxBuilder
from ranvier.backends.llvm.codegen.hexagon.registers import BYTES, RegisterFile
from ranvier.backends.llvm.codegen.kernel import Kernel
from ranvier.backends.llvm.codegen.target import Target
from ranvier.backends.llvm.codegen.values import Ptr, Vec, llvm_type
from ranvier.graph.types import DType, boolean, i8, i16, i32, u8, u16
from ranvier.native.systems.conventions import LINUX, Convention


class Hvx(Target):
    """A kernel may read up to 127 bytes past a tensor, and takes its start to be aligned to 128."""

    name = "hvx"
    processor = "hexagonv66"
    features = "+hvxv66,+hvx-length128b"
    # This pass joins unaligned accesses into slower aligned ones.
    llvm_options = ("-hexagon-vector-combine=false",)
    word = i32
    vector_bytes = BYTES
    registers = 30
    unaligned_scalars = False
    multiplies_high = True
    finished_together = 4
    # The second is for weights that take nine bits once their zero point is gone.
    matrix_dots = (Dot(u8, i8, i32, group=4), Dot(i8, i16, i32, group=2))
    depthwise_dots = (Dot(i16, i16, i32, group=2, temporaries=1),)

    def __init__(self, convention: Convention = LINUX) -> None:
        # For any other environment, LLVM saves registers by calling a library.
        super().__init__("hexagon-unknown-linux-musl", convention=convention)

    def builder(self, k: Kernel, llvm: Any) -> HvxBuilder:
        return HvxBuilder(k, llvm)

    def lanes(self, dtype: DType) -> int:
        return super().lanes(dtype) if self.has_vectors_of([dtype]) else 1

    def has_vectors_of(self, dtypes: Iterable[DType]) -> bool:
        return all(dtype.kind in "biu" and dtype.itemsize <= 4 for dtype in dtypes)

    def loop_lanes(self, widest: int) -> int:
        # Storing less than a register costs more than computing in four.
        return BYTES

    def tile_cost(self, dot: Dot, rows: int, vectors: int, steps: int) -> float:
        """In packets, each of which has two multipliers and loads one vector."""
        if not self.has_vectors_of([dot.sums]):
            # Scalar sums must leave registers for addresses, and more of them only compile slower.
            return steps * (rows * vectors + rows + vectors) * (1 if rows * vectors <= 8 else 4)
        # A product of two vectors takes both multipliers, and repeating a word takes one.
        multiplies = rows * (vectors + 0.5) if dot.group == 4 else rows * max(vectors / 2, 0.75)
        stores = vectors // 4 * 3 + (7 if vectors % 4 else 0)
        return steps * (max(multiplies, vectors) + 1) + rows * (6 * vectors + stores) + 12

    def repeat_group(self, first: Ptr, group: int, lanes: int) -> Vec:
        """Two bytes stay in a scalar register, from which a product can read them."""
        if group == 4:
            return first.load_unaligned(i32).splat(lanes).bitcast(first.dtype)
        pair = first.load_unaligned(u16).cast(i32)
        return first.k.intrinsic("llvm.hexagon.A2.combine.ll", i32, 1, pair, pair)

    def dot(self, total: Vec, a: Vec, b: Vec) -> Vec:
        if total.dtype != i32 or b.lanes == total.lanes:
            return super().dot(total, a, b)
        if a.lanes == 1:
            return _each("vdmpyhb.acc", total, total, b, a)
        if a.dtype == u8:
            return _each("vrmpybusv.acc", total, total, a, b)
        # It saturates only if all four factors are -32768.
        return total + _each("vdmpyhvsat", total, a, b)

    def interleave(self, members: Sequence[Vec]) -> tuple[Vec, Vec]:
        if len(members) != 2 or members[0].lanes > self.lanes(i16):
            return super().interleave(members)
        first, second = members
        registers, lanes = _registers(first.k), first.lanes
        halves = registers.halves("vshuffvdd", *_parts(second), *_parts(first), -first.bits // 8)
        both = registers.join(llvm_type(first.dtype, 2 * lanes), halves)
        low, high = Vec(first.k, both, first.dtype, 2 * lanes).split(lanes)
        return low, high

    def multiply_high(self, x: Vec, multiplier: Vec, *, rounded: bool) -> Vec:
        """The square of the least integer saturates, which no caller can tell from wrapping."""
        if x.lanes == 1:
            return super().multiply_high(x, multiplier, rounded=rounded)
        low = _each("vmpyewuh", x, x, multiplier)
        return _each("vmpyowh.rnd.sacc" if rounded else "vmpyowh.sacc", x, low, x, multiplier)

    def look_up(self, table: Ptr, indices: Vec) -> Vec:
        if indices.lanes == 1 or indices.bits != 8 or table.dtype not in (i8, u8):
            return super().look_up(table, indices)
        if indices.is_signed:
            table, indices = table + -128, indices ^ -128
        k, found = table.k, None
        # Each instruction looks in 32 entries of a register, which it wants interleaved.
        for half in (0, 1):
            entries = (table + half * BYTES).load(BYTES)
            (entries,) = _parts(_each("vshuffb", entries, entries))
            for block in range(4 * half, 4 * half + 4):
                name = "vlutvvb" if found is None else "vlutvvb.oracc"
                rows = zip(*([] if found is None else [found]), _parts(indices), strict=True)
                found = [_registers(k).hvx(name, *row, entries, block) for row in rows]
        joined = _registers(k).join(llvm_type(table.dtype, indices.lanes), found or [])
        return Vec(k, joined, table.dtype, indices.lanes)

    def any(self, flags: Vec) -> Vec:
        if flags.lanes == 1:
            return flags
        k = flags.k
        spilled, found = k.stack(boolean, flags.lanes), k.variable(k.constant(False, boolean))
        spilled.store(flags)
        with k.loop(0, flags.lanes) as lane:
            found.value = found.value | (spilled + lane).load()
        return found.value


def _registers(k: Kernel) -> RegisterFile:
    registers: RegisterFile = k.llvm.registers
    return registers


def _parts(x: Vec) -> list[Any]:
    return _registers(x.k).of(x.llvm).parts


def _each(instruction: str, model: Vec, *operands: Vec) -> Vec:
    """The instruction on each register of the operands. The result is like the model."""
    registers, count = _registers(model.k), len(_parts(model))
    columns = [_parts(x) if x.lanes > 1 else [x.llvm] * count for x in operands]
    parts = [registers.hvx(instruction, *row) for row in zip(*columns, strict=True)]
    return Vec(model.k, registers.join(model.llvm.type, parts), model.dtype, model.lanes)
