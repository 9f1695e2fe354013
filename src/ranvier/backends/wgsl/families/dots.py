"""The ways to multiply a quad of the input by a quad of weights, and add that to a sum."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ranvier.backends.wgsl import arithmetic
from ranvier.backends.wgsl.builder import FLOAT, INT, WORD, Shader, Val
from ranvier.backends.wgsl.machine_ops import as_signed
from ranvier.backends.wgsl.memory import QUAD, Memory, Point
from ranvier.graph.types import DType, f32, i32, i64, u8
from ranvier.schedule.expression import Access


class Factor(NamedTuple):
    access: Access
    zero_point: int = 0


class Dot:
    """In floats, or in integers less their zero points. `dtype` is that of the sums."""

    # How many quads of depth a tile holds.
    tile_quads = 4
    # If it is not zero, each sum is too large by this times the sum of the input's row.
    weight_zero_point = 0

    def __init__(self, dtype: DType) -> None:
        self.dtype = dtype
        self._lane_dtype = f32 if dtype == f32 else i32
        self.quad_type = f"vec4<{arithmetic.register(self._lane_dtype)}>"

    def element(self, value: Val, factor: Factor) -> Val:
        wide = arithmetic.cast(value, factor.access.dtype, self._lane_dtype)
        return wide - factor.zero_point if factor.zero_point else wide

    def padding(self, factor: Factor) -> int:
        """A real zero, as an `element`."""
        return 0

    def quad(self, elements: Sequence[Val]) -> Val:
        return elements[0].shader.vector(elements)

    def filled(self, shader: Shader, number: int) -> Val:
        return self.quad([arithmetic.number(shader, number, self._lane_dtype)] * QUAD)

    def load_quad(self, memory: Memory, factor: Factor, at: Point, axis: int) -> Val:
        lanes = memory.load_lanes(factor.access, at, axis)
        return self.quad([self.element(value, factor) for value in lanes])

    def add(self, total: Val, a: Val, b: Val) -> Val:
        if self.dtype == i32:
            return total + a.builtin("dot", b, type=INT)
        for lane in range(QUAD):
            if total.type == FLOAT:
                total = a.lane(lane).builtin("fma", b.lane(lane), total)
            else:
                product = a.shader.call("signed_product", a.lane(lane), b.lane(lane))
                total = arithmetic.binary("add", total, product, i64)
        return total


class ByteDot(Dot):
    """Four signed bytes in a word, which most GPUs multiply and add in one instruction."""

    tile_quads = 8

    def __init__(self, weight_zero_point: int) -> None:
        super().__init__(i32)
        self.quad_type, self.weight_zero_point = WORD, weight_zero_point

    def element(self, value: Val, factor: Factor) -> Val:
        return value + as_signed(0, factor.access.dtype)

    def padding(self, factor: Factor) -> int:
        return as_signed(factor.zero_point, factor.access.dtype)

    def quad(self, elements: Sequence[Val]) -> Val:
        word = elements[0].to(WORD) & 0xFF
        for lane in range(1, QUAD):
            word |= (elements[lane].to(WORD) & 0xFF) << 8 * lane
        return word

    def filled(self, shader: Shader, number: int) -> Val:
        return shader.constant((number & 0xFF) * 0x01010101, WORD)

    def load_quad(self, memory: Memory, factor: Factor, at: Point, axis: int) -> Val:
        if not memory.is_aligned(factor.access, at, axis):
            return super().load_quad(memory, factor, at, axis)
        word = memory.load_packed(factor.access, at)
        return word ^ 0x80808080 if factor.access.dtype == u8 else word

    def add(self, total: Val, a: Val, b: Val) -> Val:
        return total + a.builtin("dot4I8Packed", b, type=INT)
