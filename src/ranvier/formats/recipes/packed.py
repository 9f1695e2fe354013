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
from ranvier.graph.types import f32
from ranvier.ops.tensor import Tensor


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
        return x.cast(f32).apply(product, self.codes, *tables)
