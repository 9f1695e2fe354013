"""Ways to multiply packed weights, of which each 32-bit lane holds a word of one column's codes.

Masking a word leaves every few of its codes, in lanes as narrow as the input's. The input is
staged in that same order, so the weights are never shuffled, in a kernel or when they are packed.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ranvier.graph.types import DType, f32, i8, i16, i32, u8, u32

if TYPE_CHECKING:
    from ranvier.backends.llvm.codegen.target import Target
    from ranvier.backends.llvm.codegen.values import Vec

WORD_BITS = 32
# This many products of a byte and a nibble, or of two pairs of them, fit 16 bits.
MOST_STEPS = 8
_FRACTION_BITS = 23


@dataclass(frozen=True)
class BlockDot:
    """A step multiplies `group` codes in each lane by as many inputs. This one sums in int32."""

    bits: int
    inputs: DType
    weights: DType

    @property
    def group(self) -> int:
        return 4 // self.inputs.itemsize

    @property
    def steps_per_word(self) -> int:
        return WORD_BITS // self.bits // self.group

    def vectors(self, target: Target, steps: int) -> int:
        """How many vectors of columns fit half of the registers, with this many steps each."""
        widens = type(self) is BlockDot and self.inputs == i16
        registers = max(steps, MOST_STEPS) * (2 if widens and target.multiplies_halves else 1)
        return max(target.registers // 2 // registers, 1)

    @property
    def lowering(self) -> int:
        """What `unpack` takes off every code, to fit it into the weights' type."""
        return 128 if (self.weights, self.bits) == (i8, 8) else 0

    def order(self, count: int) -> list[int]:
        """The order in which the steps take this many inputs."""
        words = np.arange(count).reshape(-1, self.group, self.steps_per_word)
        return [*map(int, words.transpose(0, 2, 1).flat)]

    def unpack(self, word: Vec, zero_points: Vec | int) -> Iterator[Vec]:
        """The weights of each step. Integer sums see to the zero points in `start`."""
        mask = sum((1 << self.bits) - 1 << m * WORD_BITS // self.group for m in range(self.group))
        for step in range(self.steps_per_word):
            codes = ((word >> step * self.bits) & mask).bitcast(self.weights)
            yield codes ^ self.lowering if self.lowering else codes

    def begin(self, start: Vec, x: Vec, weights: Vec) -> Vec:
        """The first step. Either this or `finish` adds `start`."""
        return self.add(start, x, weights)

    def add(self, total: Vec, x: Vec, weights: Vec) -> Vec:
        a, b = (weights, x) if self.weights == u8 else (x, weights)
        return x.k.target.dot(total, a, b)

    def finish(self, start: Vec, total: Vec) -> Vec:
        return total.cast(f32)


@dataclass(frozen=True)
class HalfDot(BlockDot):
    """Sums in both halves of each lane, which are added up once, at the end."""

    def begin(self, start: Vec, x: Vec, weights: Vec) -> Vec:
        return x.k.target.multiply_pairs(weights, x) if self.inputs == i8 else weights * x

    def add(self, total: Vec, x: Vec, weights: Vec) -> Vec:
        return total + self.begin(total, x, weights)

    def finish(self, start: Vec, total: Vec) -> Vec:
        return total.k.target.add_pairs(start, total).cast(f32)


@dataclass(frozen=True)
class FloatDot(BlockDot):
    def unpack(self, word: Vec, zero_points: Vec | int) -> Iterator[Vec]:
        """Under the right exponent, a code needs no shift and no conversion."""
        for half in (word, word >> 16):
            for place in range(0, 16, self.bits):
                power = 2.0 ** (_FRACTION_BITS - place)
                field = half & (1 << self.bits) - 1 << place
                raised = (field | int(np.float32(power).view(u32))).bitcast(f32)
                if isinstance(zero_points, int):
                    yield raised - (power + zero_points)
                elif zero_points.dtype == i32:
                    yield raised - (zero_points.cast(f32) + power)
                else:
                    yield raised - power - zero_points

    def begin(self, start: Vec, x: Vec, weights: Vec) -> Vec:
        return x * weights

    def add(self, total: Vec, x: Vec, weights: Vec) -> Vec:
        return x.multiply_add(weights, total)

    def finish(self, start: Vec, total: Vec) -> Vec:
        return total


def block_dot(target: Target, bits: int, inputs: DType) -> BlockDot:
    """The target's fastest way for inputs that fit this type."""
    if inputs != i8:
        return (FloatDot if inputs == f32 else BlockDot)(bits, inputs, inputs)
    fastest = target.matrix_dots[0]
    has_bytes = fastest.inputs.itemsize == 1
    if has_bytes and fastest.weight_range is None:
        # The codes have no sign, so they take the place of what is usually the input.
        return BlockDot(bits, i8, fastest.inputs)
    if bits == 8:
        return BlockDot(bits, i16, i16)
    return HalfDot(bits, i8, u8) if has_bytes else HalfDot(bits, i16, i16)
