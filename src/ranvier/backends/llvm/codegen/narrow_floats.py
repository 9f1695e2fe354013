"""float16, bfloat16 and the float8 types, which are stored as bits and computed as float32."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ranvier.backends.llvm.codegen.values import Vec
from ranvier.graph.types import DType, f16, f32, is_float, u32


class Format(NamedTuple):
    exponent_bits: int
    fraction_bits: int
    # Without infinities, only all ones is NaN, and that is also where overflow goes.
    has_infinity: bool = True

    @property
    def rebias(self) -> int:
        """What float32's exponent field is larger by."""
        return 128 - (1 << self.exponent_bits - 1)

    @property
    def all_ones(self) -> int:
        return (1 << self.exponent_bits + self.fraction_bits) - 1

    @property
    def first_special(self) -> int:
        infinity = self.all_ones >> self.fraction_bits << self.fraction_bits
        return infinity if self.has_infinity else self.all_ones


FORMATS = {
    "float16": Format(5, 10),
    "bfloat16": Format(8, 7),
    "float8_e5m2": Format(5, 2),
    "float8_e4m3fn": Format(4, 3, has_infinity=False),
}


def is_narrow(dtype: DType) -> bool:
    return is_float(dtype) and dtype.itemsize < 4


def bits_type(dtype: DType) -> DType:
    return np.dtype(f"u{dtype.itemsize}")


def widen(bits: Vec, dtype: DType) -> Vec:
    if dtype == f16 and bits.k.target.converts_halves:
        return bits.bitcast(f16).cast(f32)
    layout, wide = FORMATS[dtype.name], bits.cast(u32)
    if not layout.rebias:
        return (wide << 16).bitcast(f32)
    size = wide & layout.all_ones
    shifted = size << 23 - layout.fraction_bits
    normal = shifted + (layout.rebias << 23)
    subnormal = ((normal + (1 << 23)).bitcast(f32) - 2.0 ** (layout.rebias - 126)).bitcast(u32)
    result = (size >= layout.first_special).select(shifted | 0xFF << 23, normal)
    result = (shifted < 1 << 23).select(subnormal, result)
    return (result | (wide ^ size) << 32 - bits.bits).bitcast(f32)


def narrow(x: Vec, dtype: DType) -> Vec:
    """The bits of the nearest value, ties to even."""
    if dtype == f16 and x.k.target.converts_halves:
        return x.cast(f16).bitcast(bits_type(dtype))
    layout, size = FORMATS[dtype.name], abs(x).bitcast(u32)
    dropped = 23 - layout.fraction_bits
    to_even = (1 << dropped - 1) - 1 + (size >> dropped & 1)
    result = size - (layout.rebias << 23) + to_even >> dropped
    if layout.rebias:
        # Adding this lines a subnormal's bits up at the bottom, rounded.
        magic = x.like(2.0 ** (layout.rebias - 126 + dropped))
        subnormal = (abs(x) + magic).bitcast(u32) - magic.bitcast(u32)
        result = (size < layout.rebias + 1 << 23).select(subnormal, result)
    result = x.is_nan().select(layout.all_ones, result.minimum(layout.first_special))
    return (result | x.bitcast(u32) >> 31 << 8 * dtype.itemsize - 1).cast(bits_type(dtype))


def rounded(x: Vec, dtype: DType) -> Vec:
    return widen(narrow(x, dtype), dtype)
