"""The product with weights that are quantized in blocks, and stay packed."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.graph.facts import Facts
from ranvier.graph.op import Op
from ranvier.graph.types import Array, TensorType, f32, f64, i8, i16, u8

# The largest magnitude of a narrowed input.
PEAK_STEPS = 127
# A smaller largest magnitude counts as this one, so that the inverse of its step is finite.
LEAST_PEAK = 2.0**-119


@dataclass(frozen=True)
class BlockMatMul(Op):
    """(..., depth) times a matrix whose elements are `(code - zero_point) * scale`, in float32.

    - The input is float32, int8 or int16.
    - The codes are uint8 (columns, blocks, bytes): `block` unsigned fields of `bits` bits for each
      run of depth, lowest bits first. The last block may reach past the depth.
    - The scales are float32 (columns, blocks).
    - So are the zero points, or else uint8. Without them, each is `2 ** (bits - 1)`.

    With `narrows`, each block of each row of the input is first rounded to a whole number of
    steps, of which its largest magnitude is 127. A block that is not finite becomes NaN.
    """

    bits: int
    block: int
    narrows: bool = False

    @property
    def midpoint(self) -> int:
        return 1 << self.bits - 1

    def infer(
        self, facts: Facts, x: TensorType, codes: TensorType, *tables: TensorType
    ) -> TensorType:
        facts.require(self.bits in (2, 4, 8), because="weights must have 2, 4 or 8 bits")
        is_whole = self.block >= 1 and self.block * self.bits % 8 == 0
        facts.require(is_whole, because="a block must be a whole number of bytes")
        facts.require(x.rank >= 1, len(tables) in (1, 2), because=f"cannot multiply {x} by blocks")
        x.expect_dtype(*([f32] if self.narrows else [f32, i8, i16]))
        codes.expect_dtype(u8)
        columns = codes.expect_rank(3)[0]
        grid = columns, dims.ceil_divide(x.shape[-1], self.block)
        because = "the input's features must be those of the weights"
        facts.same_shape(codes.shape, (*grid, self.block * self.bits // 8), because=because)
        for table, dtypes in zip(tables, ([f32], [f32, u8]), strict=False):
            table.expect_dtype(*dtypes)
            facts.same_shape(table.shape, grid, because="each block needs a scale")
        return TensorType(f32, (*x.shape[:-1], columns))

    def reference(self, x: Array, codes: Array, scales: Array, zeros: Array | None = None) -> Array:
        (columns, blocks, _), depth = codes.shape, x.shape[-1]
        shifts = np.arange(0, 8, self.bits, dtype=u8)
        fields = (codes[..., None] >> shifts) & (1 << self.bits) - 1
        centres = self.midpoint if zeros is None else zeros[..., None]
        steps = fields.reshape(columns, blocks, self.block).astype(f32) - centres
        weights = (steps * scales[..., None]).reshape(columns, blocks * self.block)[:, :depth]
        rows = self._narrowed(x, blocks) if self.narrows else x.astype(f64)
        return np.asarray(rows @ weights.T.astype(f64), f32)

    def _narrowed(self, x: Array, blocks: int) -> Array:
        *outer, depth = x.shape
        padded = np.pad(x, [*[(0, 0)] * len(outer), (0, blocks * self.block - depth)])
        runs = padded.reshape(*outer, blocks, self.block)
        peaks = np.maximum(np.abs(runs).max(-1, keepdims=True), np.float32(LEAST_PEAK))
        rounded = np.rint(runs * (PEAK_STEPS / peaks)).astype(f64) * (peaks / PEAK_STEPS)
        return np.asarray(rounded.reshape(padded.shape)[..., :depth])

    def multiply_accumulates(self, *operands: TensorType, result: TensorType) -> Dim:
        return result.size * operands[0].shape[-1]

    def reference_work(self, *operands_and_results: TensorType) -> Dim:
        *operands, result = operands_and_results
        return self.multiply_accumulates(*operands, result=result)
