"""Integers of 2, 4 or 8 bits, several to a byte, and the matrices that are made of them."""

from __future__ import annotations

import functools
import operator
from typing import NamedTuple

import numpy as np

from ranvier import ops
from ranvier.formats.recipes.movement import pad_axis
from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.graph.types import f32, i8, i32, is_float, u8
from ranvier.ops.movement import concrete
from ranvier.ops.tensor import Tensor

# Fewer stay in cache as bytes, which multiply faster and on more devices.
LEAST_PACKED_WEIGHTS = 1 << 18
_USUAL_BLOCK = 32


def unpack(packed: Tensor, bits: int, count: Dim | None = None) -> Tensor:
    """The first `count` fields along the last axis, a byte for each. Low bits come first."""
    fields = packed
    if bits < 8:
        spread = (packed.unsqueeze(-1) >> np.arange(0, 8, bits)) & (1 << bits) - 1
        fields = spread.reshape(*packed.shape[:-1], packed.shape[-1] * (8 // bits))
    return fields if count is None else fields.slice(-1, 0, count)


def pack(fields: Tensor, bits: int) -> Tensor:
    """Undoes `unpack`. Zeros fill the last byte."""
    per_byte = 8 // bits
    count = dims.ceil_divide(fields.shape[-1], per_byte)
    whole = pad_axis(fields, fields.rank - 1, 0, count * per_byte - fields.shape[-1])
    parts = [whole.slice(-1, place, count, per_byte) for place in range(per_byte)]
    shifted = (part << place * bits if place else part for place, part in enumerate(parts))
    return functools.reduce(operator.or_, shifted)


def origin(steps: Tensor, bits: int) -> int:
    """The code that stands for a step of 0."""
    return 1 << bits - 1 if steps.dtype == i8 else 0


def codes_of(steps: Tensor, bits: int) -> Tensor:
    """int8 or uint8 that fit this many bits, as unsigned fields."""
    return steps.cast(u8) + origin(steps, bits) if steps.dtype == i8 else steps


def gather_packed(steps: Tensor, bits: int, indices: Tensor, axis: int) -> Tensor:
    """`steps.gather(indices, axis)`, from a table that is stored with several to a byte."""
    is_narrow = bits < 8 and steps.is_constant and steps.dtype in (i8, u8)
    if not is_narrow or steps.axis(axis) == steps.rank - 1:
        return steps.gather(indices, axis)
    found = unpack(pack(codes_of(steps, bits), bits).gather(indices, axis), bits, steps.shape[-1])
    return (found - origin(steps, bits)).cast(steps.dtype).quantized_as(steps.quantization)


def stays_packed(steps: Tensor, bits: int) -> bool:
    """Whether `exact_product` takes these steps, and stores them in less than a byte each."""
    return bits < 8 and steps.dtype == i8 and steps.is_constant and steps.type.size != 0


def exact_product(x: Tensor, steps: Tensor, bits: int) -> Tensor:
    """The int32 `x @ steps.T`, for signed steps that stay packed and an input within ±255."""
    # Longer sums might not fit the 24 bits of a float.
    longest, (rows, depth), parts = 1 << 17 - bits, steps.shape, []
    assert isinstance(depth, int)
    ones = steps.like(np.ones(concrete((rows, 1))), f32)
    for start in range(0, depth, longest):
        length = min(depth - start, longest)
        fields = codes_of(steps.slice(1, start, length), bits)
        matrix = PackedMatrix.of_fields(fields, ones, None, bits, whole_row(length))
        parts.append(matrix.multiply(x.slice(-1, start, length)).cast(i32))
    return functools.reduce(operator.add, parts)


def whole_row(depth: int) -> int:
    """A block that holds all of the depth, and suits the kernels."""
    return depth + -depth % _USUAL_BLOCK


class PackedMatrix(NamedTuple):
    """The operands of `ops.BlockMatMul`. Each row holds the weights of one output."""

    codes: Tensor
    scales: Tensor
    zero_points: Tensor | None
    bits: int
    block: int

    @classmethod
    def of_fields(
        cls, fields: Tensor, scales: Tensor, zero_points: Tensor | None, bits: int, block: int
    ) -> PackedMatrix:
        """From a matrix with a byte for each code."""
        (rows, depth), blocks = fields.shape, scales.shape[1]
        whole = pad_axis(fields, 1, 0, blocks * block - depth).reshape(rows, blocks, block)
        return cls(pack(whole, bits), scales.cast(f32), zero_points, bits, block)

    def multiply(self, x: Tensor, narrows: bool = False) -> Tensor:
        """`x @ matrix.T`, in float32."""
        tables = [self.scales, self.zero_points] if self.zero_points else [self.scales]
        product = ops.BlockMatMul(self.bits, self.block, narrows)
        return (x.cast(f32) if is_float(x.dtype) else x).apply(product, self.codes, *tables)
