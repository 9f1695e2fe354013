"""Sizes and positions that arrive as tensors.

ONNX gives meaning to sizes that are negative, zero or too large. Spelling each of those cases out
in symbols would hide that two extents are equal, so where the inputs' shapes alone decide, the
usual case is assumed. Shapes that break an assumption are lowered again, as plain numbers.
"""

from __future__ import annotations

from collections.abc import Sequence

from ranvier import ops
from ranvier.graph import dims
from ranvier.graph.builder import Builder
from ranvier.graph.dims import Condition, Dim, Expr
from ranvier.graph.errors import ShapeError
from ranvier.graph.limits import MAX_EXTENT
from ranvier.graph.types import i64, is_integer
from ranvier.ops.tensor import Tensor


def read(x: Tensor, low: int = -MAX_EXTENT, *, saturate: bool = False) -> list[Dim]:
    """The elements of a small tensor as dimensions. Only those not known yet become symbols."""
    if x.type.size == 0:
        return []
    if not is_integer(x.dtype):
        x = x.cast(i64)
    node = x.value.produced_by(ops.Reshape)
    parts = x.value.produced_by(ops.Concat) if x.rank == 1 else None
    if inner := node or parts:
        pieces = (Tensor(x.builder, value) for value in inner.inputs)
        return [dim for piece in pieces for dim in read(piece, low, saturate=saturate)]
    if x.constant is not None:
        return list(x.constant.ravel().tolist())
    if saturate and not x.value.produced_by(ops.Sizes):
        x = x.clamp(low, MAX_EXTENT)
    return list(x.builder.read_sizes(x.value, low))


def read_one(x: Tensor, low: int = 0, *, saturate: bool = False) -> Dim:
    contents = read(x, low, saturate=saturate)
    if len(contents) != 1:
        raise ShapeError(f"expected one number, but found {x.type}")
    return contents[0]


def known(x: Tensor) -> list[Dim] | None:
    """The elements of an integer tensor, if that takes no reading at run time."""
    small = x.constant is not None and x.constant.size <= 64
    return read(x) if is_integer(x.dtype) and (small or x.value.produced_by(ops.Sizes)) else None


def tensor(builder: Builder, contents: Sequence[Dim]) -> Tensor:
    return Tensor(builder, builder.sizes(contents))


def named(builder: Builder, extent: Dim) -> Dim:
    """A symbol for the value of an expression, which keeps later expressions small."""
    if not isinstance(extent, Expr):
        return extent
    name = builder.fresh()
    builder.add_many(ops.ReadSizes((name,)), builder.sizes([extent]))
    return name


def is_natural(builder: Builder, dim: Dim) -> bool:
    """Whether the dimension cannot be negative, perhaps because it is some tensor's extent."""
    condition = dims.at_least(dim, 0)
    if not isinstance(condition, Condition):
        return condition
    if condition in builder.facts.requirements:
        return True
    return builder.parent is not None and is_natural(builder.parent, dim)


def assume(builder: Builder, condition: bool | Condition) -> bool:
    """Whether the condition holds, or may be required because the inputs' shapes decide it."""
    if not isinstance(condition, Condition):
        return condition
    if not condition.symbols <= builder.facts.solvable:
        return False
    builder.facts.require(condition, because="a size or a position must be in range")
    return True


def is_below_zero(dim: Dim) -> Dim:
    """1 if the dimension is negative, and otherwise 0."""
    return dims.minimum(dims.maximum(-dim, 0), 1)
