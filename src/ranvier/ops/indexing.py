"""Operators whose indices come from data. An index out of range is a `DataError`."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ranvier.graph.dims import Expr, typical
from ranvier.graph.errors import DataError
from ranvier.graph.facts import Facts
from ranvier.graph.ir import Node
from ranvier.graph.op import Context, Op
from ranvier.graph.types import Array, TensorType, boolean, i32, is_integer
from ranvier.ops.elementwise import Binary

INDEX_OUT_OF_RANGE = "an index is out of range"
_LONG_ROW = 8
_OFTEN = 4


def _check_indices(indices: Array, extent: int) -> None:
    wrong = indices[(indices < 0) | (indices >= extent)]
    if wrong.size:
        raise DataError(f"{INDEX_OUT_OF_RANGE}: {wrong.flat[0]} on an axis of {extent}")


@dataclass(frozen=True)
class Gather(Op):
    """`numpy.take` along an axis. The first `batch_dims` axes of both operands go together."""

    axis: int
    batch_dims: int = 0

    def infer(self, facts: Facts, x: TensorType, indices: TensorType) -> TensorType:
        x.expect_axis(self.axis)
        shared = self.batch_dims
        facts.require(is_integer(indices.dtype), because=f"indices cannot be {indices.dtype}")
        facts.require(0 <= shared <= self.axis, because="batch axes come before the gathered axis")
        batch = facts.same_shape(
            x.shape[:shared], indices.shape[:shared], because="batches must agree"
        )
        before, after = x.shape[shared : self.axis], x.shape[self.axis + 1 :]
        return x.with_shape(*batch, *before, *indices.shape[shared:], *after)

    def reference(self, x: Array, indices: Array) -> Array:
        _check_indices(indices, x.shape[self.axis])
        shared = self.batch_dims
        shape = x.shape[: self.axis] + indices.shape[shared:] + x.shape[self.axis + 1 :]
        result = np.empty(shape, x.dtype)
        if math.prod(shape):
            for item in np.ndindex(x.shape[:shared]):
                result[item] = np.take(x[item], indices[item].astype(np.intp), self.axis - shared)
        return result

    def symbolic(self, *contents: Array) -> Array | None:
        x, indices = contents
        if any(isinstance(index, Expr) for index in indices.flat):
            return None
        return self.reference(x, indices.astype(np.intp))


def is_spread_by_rows(node: Node[Op]) -> bool:
    """Whether it gathers long rows so often that they are worth making contiguous first."""
    # Indices along one axis, as a resize has, read the rows in order.
    if not isinstance(node.op, Gather) or len(node.inputs[1].shape) < 3:
        return False
    x, axis = node.inputs[0], node.op.axis
    has_long_rows = axis < len(x.shape) - 1 and typical(x.shape[-1]) >= _LONG_ROW
    return has_long_rows and typical(node.output.type.size) >= _OFTEN * typical(x.type.size)


@dataclass(frozen=True)
class Scatter(Op):
    """`x` with `updates[i]` combined into the row `indices[i]`, for each `i` in order."""

    combine: Literal["replace", "add", "mul", "max", "min"] = "replace"

    def infer(
        self, facts: Facts, x: TensorType, indices: TensorType, updates: TensorType
    ) -> TensorType:
        x.expect_axis(0)
        updates.expect_dtype(x.dtype)
        facts.require(is_integer(indices.dtype), because=f"indices cannot be {indices.dtype}")
        rows = (*indices.expect_rank(1), *x.shape[1:])
        facts.same_shape(rows, updates.shape, because="there must be one row of updates per index")
        return x

    def reference(self, x: Array, indices: Array, updates: Array) -> Array:
        _check_indices(indices, len(x))
        result = x.copy()
        for i, row in enumerate(indices):
            new = updates[i, ...]
            if self.combine != "replace":
                new = Binary(self.combine).reference(result[row, ...], new)
            result[row] = new
        return result


@dataclass(frozen=True)
class NonZero(Op):
    """The positions at which a boolean vector is true, in order. Their number binds `count`."""

    count: Expr

    @property
    def binds(self) -> tuple[Expr, ...]:
        return (self.count,)

    def infer(self, facts: Facts, mask: TensorType) -> TensorType:
        mask.expect_rank(1)
        mask.expect_dtype(boolean)
        return TensorType(i32, (self.count,))

    def run(self, context: Context, *arrays: Array) -> tuple[Array, ...]:
        positions = np.flatnonzero(arrays[0]).astype(i32)
        context.sizes[str(self.count)] = len(positions)
        return (positions,)


@dataclass(frozen=True)
class Check(Op):
    """Fail with a `DataError` unless every element is true. It has no results."""

    message: str
    is_pure = False

    def infer(self, facts: Facts, holds: TensorType) -> tuple[()]:
        holds.expect_dtype(boolean)
        return ()

    def reference(self, holds: Array) -> tuple[()]:
        if not holds.all():
            raise DataError(self.message)
        return ()
