"""The AArch64 instruction sets."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from ranvier.backends.llvm.codegen.dots import Accumulators, Dot
from ranvier.backends.llvm.codegen.kernel import Kernel
from ranvier.backends.llvm.codegen.target import Target
from ranvier.backends.llvm.codegen.values import Ptr, Vec, concatenate
from ranvier.graph.types import i8, i16, i32, i64, u8

_WORDS = 4
# For the weights that stream past a tile's rows. Where the depth is too short for a loop, LLVM
# mixes the epilogue into the products, and needs more.
_SPARE_REGISTERS, _SPARE_WITHOUT_LOOP = 4, 8
# A lane of 16 bits must be in the first 16 registers, and more rows than this spill from those.
_MOST_ROWS = 8
# LLVM loads a matrix product's operands early, and leaves this many registers for all else.
_MOST_BLOCKS = 20
# A register holds this many of its steps of one row.
_MATRIX_STEPS = 2
# One instruction looks in a table of four registers.
_TABLE_BYTES = 64
_FULL_SYSTEM = 15


class Neon(Target):
    """Armv8.0. Subnormals are not slow here, so the float mode is left alone."""

    name = "neon"
    processor = "cortex-a53"
    features = "-aes,-sha2,-crc,+fix-cortex-a53-835769"
    registers = 32
    steps_per_load = 4
    multiplies_halves = True
    multiplies_high = True
    paired_pixels = 3
    finished_together = 2
    side_by_side = 2
    converts_halves = True
    shuffles_freely = True

    def tile_cost(self, dot: Dot, rows: int, vectors: int, steps: int) -> float:
        """In instructions, because the smaller cores overlap few loads with products.

        That ranks tiles as llvm-mca's models of the cores do: see `benchmarks/neon.py`.
        """
        needed = rows * vectors + rows + _spare(steps, self.steps_per_load)
        if rows > _MOST_ROWS or needed > self.registers:
            return math.inf
        step = rows * vectors + vectors + (rows + 3) / self.steps_per_load
        return steps * step + rows * (3 * vectors + 4 * (vectors % 2)) + 16

    def repeat_groups(self, first: Ptr, group: int, lanes: int, count: int) -> Iterator[Vec]:
        """A product can take one operand from a lane, so that one load serves several steps."""
        for start in range(0, count, self.steps_per_load):
            size = min(self.steps_per_load, count - start)
            held = (first + start * group).load(size * group)
            held = held.bitcast(i32) if group > 1 else held
            for lane in range(size):
                yield held.shuffle([lane] * lanes).bitcast(first.dtype)

    def dot(self, total: Vec, a: Vec, b: Vec) -> Vec:
        is_usual = (total.dtype, a.dtype, b.dtype, total.lanes) == (i32, i16, i16, _WORDS)
        if not is_usual or a.lanes > 2 * _WORDS:
            return super().dot(total, a, b)
        halves = zip(b.split(_WORDS), a.split(_WORDS), strict=True)
        products = [_instruction("smull.v4i32", total, *half) for half in halves]
        if len(products) == 1:
            return total + products[0]
        return total + _instruction("addp.v4i32", total, *products)

    def add_pairs(self, total: Vec, halves: Vec) -> Vec:
        return total + _instruction("saddlp.v4i32.v8i16", total, halves)

    def multiply_high(self, x: Vec, multiplier: Vec, *, rounded: bool) -> Vec:
        """The square of the least integer saturates, which no caller can tell from wrapping."""
        if x.lanes == 1:
            return super().multiply_high(x, multiplier, rounded=rounded)
        name = "sqrdmulh.v4i32" if rounded else "sqdmulh.v4i32"
        return _by_register(lambda a, b: _instruction(name, a, a, b), x, multiplier)

    def shift_rounding(self, x: Vec, count: Vec) -> Vec:
        if x.lanes == 1:
            return super().shift_rounding(x, count)
        return _by_register(lambda a, n: _instruction("srshl.v4i32", a, a, n), x, x.like(-count))

    def round(self, x: Vec, mode: Literal["floor", "ceil", "trunc", "roundeven"]) -> Vec:
        return x.generic(mode)

    def look_up(self, table: Ptr, indices: Vec) -> Vec:
        if indices.lanes < 8 or indices.bits != 8 or table.dtype not in (i8, u8):
            return super().look_up(table, indices)
        if indices.is_signed:
            table, indices = table + -128, indices ^ -128

        def in_register(places: Vec) -> Vec:
            found = table.k.constant(0, table.dtype, places.lanes)
            # An index outside the quarter leaves its lane as it was.
            for start in range(0, 256, _TABLE_BYTES):
                quarter = (table + start).load(_TABLE_BYTES).split(self.vector_bytes)
                found = _instruction("tbx4.v16i8", found, found, *quarter, places - start)
            return found

        return _by_register(in_register, indices)

    def pause(self, k: Kernel) -> None:
        # On most cores `yield` takes no time, and a worker would give up spinning too soon.
        k.effect("llvm.aarch64.isb", k.constant(_FULL_SYSTEM, i32))


class NeonDot(Neon):
    """Adds the instruction that sums four products of bytes into each lane."""

    name = "neon-dot"
    processor = "generic"
    features = "+dotprod"
    # The second is for weights that take nine bits once their zero point is gone.
    matrix_dots: tuple[Dot, ...] = (Dot(i8, i8, i32, group=4), Dot(i16, i16, i32))
    depthwise_dots = matrix_dots

    def dot(self, total: Vec, a: Vec, b: Vec) -> Vec:
        if (a.dtype, a.lanes, total.lanes) != (i8, self.vector_bytes, _WORDS):
            return super().dot(total, a, b)
        return _instruction("sdot.v4i32.v16i8", total, total, b, a)


@dataclass(frozen=True)
class MatrixDot(Dot):
    """`smmla`: two rows of eight bytes by two columns of eight, into a 2×2 block of sums."""

    def registers(self, rows: int, vectors: int) -> int:
        # Two rows have two blocks for each vector, and wait as loaded and as one step's operand.
        return -(-rows // 2) * (2 * vectors + 3)

    def steps_per_load(self, k: Kernel) -> int:
        return _MATRIX_STEPS

    def read(self, rows: Sequence[Ptr], lanes: int, steps: int) -> list[Iterator[Vec]]:
        """An operand for each two rows. A last odd row is paired with itself."""

        def operands(pair: Sequence[Ptr]) -> Iterator[Vec]:
            for start in range(0, steps, _MATRIX_STEPS):
                count = min(steps - start, _MATRIX_STEPS)
                loaded = [(row + start * self.group).load(count * self.group) for row in pair]
                upper, lower = loaded[0].bitcast(i64), loaded[-1].bitcast(i64)
                for step in range(count):
                    yield upper.shuffle([step, count + step], lower).bitcast(self.inputs)

        return [operands(rows[first : first + 2]) for first in range(0, len(rows), 2)]

    def accumulators(self, start: Sequence[Vec], rows: int) -> Accumulators:
        return _Blocks(start, rows)


class _Blocks(Accumulators):
    """Each register holds two columns of one row, and then those of the next."""

    def __init__(self, start: Sequence[Vec], rows: int) -> None:
        blocks = [vector.shuffle([c, c + 1] * 2) for vector in start for c in (0, 2)]
        super().__init__(blocks, -(-rows // 2))

    def step(self, inputs: Sequence[Iterator[Vec]], weights: Callable[[int], Vec]) -> None:
        held = [next(pair) for pair in inputs]
        for v in range(self._vectors // 2):
            for block, w in enumerate(weights(v).split(Neon.vector_bytes), 2 * v):
                for totals, x in zip(self._rows, held, strict=True):
                    total = totals[block].value
                    totals[block].value = _instruction("smmla.v4i32.v16i8", total, total, x, w)

    def total(self, row: int, vector: int) -> Vec:
        left, right = (block.value for block in self._rows[row // 2][2 * vector : 2 * vector + 2])
        return left.shuffle([2 * (row % 2) + lane for lane in (0, 1, 4, 5)], right)


class NeonMatrix(NeonDot):
    """Adds `i8mm`, which does twice the products of `sdot` in an instruction."""

    name = "neon-i8mm"
    features = "+dotprod,+i8mm"
    matrix_dots = (MatrixDot(i8, i8, i32, group=8), *NeonDot.matrix_dots)

    def tile_cost(self, dot: Dot, rows: int, vectors: int, steps: int) -> float:
        if not isinstance(dot, MatrixDot):
            return super().tile_cost(dot, rows, vectors, steps)
        pairs = -(-rows // 2)
        if 2 * pairs * vectors + _spare(steps, _MATRIX_STEPS) > _MOST_BLOCKS:
            return math.inf
        step = 2 * pairs * vectors + vectors + 2 * pairs + 1
        return steps * step + rows * (4 * vectors + 4 * (vectors % 2)) + 16


def _spare(steps: int, steps_per_turn: int) -> int:
    return _SPARE_REGISTERS if steps > steps_per_turn else _SPARE_WITHOUT_LOOP


def _instruction(name: str, model: Vec, *operands: Vec) -> Vec:
    """The result is like the model."""
    return model.k.intrinsic(f"llvm.aarch64.neon.{name}", model.dtype, model.lanes, *operands)


def _by_register(compute: Callable[..., Vec], *operands: Vec) -> Vec:
    """A function of whole registers, for operands of any length."""
    lanes, size = operands[0].lanes, Neon.vector_bytes // operands[0].dtype.itemsize
    registers = (x.padded(lanes + -lanes % size).split(size) for x in operands)
    return concatenate([compute(*row) for row in zip(*registers, strict=True)]).part(0, lanes)
