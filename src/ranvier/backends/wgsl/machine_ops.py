"""The operator that lowering leaves in place of matrix products and convolutions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from ranvier import ops
from ranvier.graph.dims import Dim
from ranvier.graph.facts import Facts
from ranvier.graph.types import DType, TensorType, u8
from ranvier.schedule.views import MachineOp

Layout = Literal["packed", "depth_last", "columns_last"]


@dataclass(frozen=True)
class Gemm(MachineOp):
    """A product whose weights are a stack of matrices, one for each group of a convolution.

    `packed` weights are (..., quads of depth, columns, 4), so that neighbouring threads load
    neighbouring quads. Where it `takes_bytes`, it leaves the input's zero point in.
    """

    product: ops.Conv2d | ops.MatMul
    result: TensorType
    layout: Layout
    depth: Dim
    window_size: tuple[Dim, Dim] = (1, 1)

    def infer(self, facts: Facts, x: TensorType, weights: TensorType) -> TensorType:
        return self.result

    def multiply_accumulates(self, *operands: TensorType, result: TensorType) -> Dim:
        return result.size * self.depth


def takes_bytes(product: ops.Product, x: DType, weights: DType) -> bool:
    return x.itemsize == weights.itemsize == 1 and not product.wide


def as_signed(zero_point: int, dtype: DType) -> int:
    """Unsigned bytes are multiplied as signed ones, 128 lower."""
    return zero_point - 128 if dtype == u8 else zero_point
