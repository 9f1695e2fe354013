"""The sum of two quantized tensors, as one operator. `lowering.affine` finds its numbers."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ranvier import ops
from ranvier.backends.llvm.codegen.values import Vec, concatenate
from ranvier.graph.facts import Facts
from ranvier.graph.types import Array, DType, TensorType, i16, i32

# A byte shifted this far still fits 16 bits, and so do both parts of a weight that is cut here.
_LOW_BITS = 7
WEIGHT_BITS = 15 + _LOW_BITS


@dataclass(frozen=True)
class WeightedSum(ops.Elementwise):
    """`(a * x + b * y + offset) >> shift` of two bytes, clamped. Only the whole fits int32."""

    dtype: DType
    weights: tuple[int, int]
    offset: int
    shift: int
    bounds: tuple[int, int]

    def infer(self, facts: Facts, x: TensorType, y: TensorType) -> TensorType:
        return TensorType(self.dtype, facts.broadcast(x.shape, y.shape))

    def reference(self, x: Array, y: Array) -> Array:
        total = x.astype(int) * self.weights[0] + y.astype(int) * self.weights[1] + self.offset
        return np.asarray(np.clip(total >> self.shift, *self.bounds)).astype(self.dtype)


def weighted_sum(op: WeightedSum, x: Vec, y: Vec) -> Vec:
    k, target, lanes = x.k, x.k.target, max(x.lanes, y.lanes)
    multiplies_pairs = any(dot.group == 2 for dot in target.depthwise_dots)
    size = min(lanes, target.lanes(i16))
    if not (multiplies_pairs and target.shuffles_freely) or size not in (8, 16, 32) or lanes % size:
        a, b = (v.cast(i32).splat(lanes) * w for v, w in zip((x, y), op.weights, strict=True))
        return (a + b + op.offset >> op.shift).clamp(*op.bounds)
    parts = divmod(np.tile(op.weights, size // 2), 1 << _LOW_BITS)
    high, low = (k.vector(part.astype(i16)) for part in parts)
    offset, results = k.constant(op.offset, i32, size // 2), []
    for members in zip(*(v.cast(i16).splat(lanes).split(size) for v in (x, y)), strict=True):
        totals = (
            target.dot(target.dot(offset, pairs, low), pairs << _LOW_BITS, high)
            for pairs in target.interleave(members)
        )
        results.append(target.narrow(*(total >> op.shift for total in totals)))
    return concatenate(results).clamp(*op.bounds)
