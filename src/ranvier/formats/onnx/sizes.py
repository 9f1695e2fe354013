"""Sizes and positions that arrive as tensors."""

from __future__ import annotations

from collections.abc import Sequence

from ranvier import ops
from ranvier.graph import dims
from ranvier.graph.builder import Builder
from ranvier.graph.dims import Condition, Dim, Expr
from ranvier.graph.errors import ShapeError, UndecidedError
from ranvier.graph.limits import MAX_EXTENT, MAX_RANK
from ranvier.graph.types import i64, is_integer
from ranvier.ops.tensor import Tensor

# No shape, list of axes or list of paddings is longer.
MOST_NUMBERS = 4 * MAX_RANK


def read(
    x: Tensor, low: int = -MAX_EXTENT, *, saturate: bool = False, most: int = MOST_NUMBERS
) -> list[Dim]:
    """The elements of a small tensor as dimensions. Only those not known yet become symbols."""
    if dims.range_of(x.type.size)[0] > most:
        raise ShapeError(f"expected a few integers, but found {x.type}")
    if not x.type.is_static:
        raise UndecidedError(f"a list of sizes must have a known length, but is {x.type}")
    contents: list[Dim] = []
    pending = [x if is_integer(x.dtype) else x.cast(i64)]
    while pending:
        part = pending.pop()
        if part.type.size == 0:
            continue
        if pieces := _pieces(part):
            pending += reversed(pieces)
        elif part.constant is not None:
            contents += part.constant.ravel().tolist()
        else:
            if saturate and not part.value.produced_by(ops.Sizes):
                part = part.clamp(low, MAX_EXTENT)
            contents += x.builder.read_sizes(part.value, low)
    return contents


def _pieces(x: Tensor) -> list[Tensor]:
    """The tensors that were only reshaped or joined to make this one, if any."""
    joined = x.value.produced_by(ops.Concat) if x.rank == 1 else None
    node = x.value.produced_by(ops.Reshape) or joined
    pieces = [Tensor(x.builder, value) for value in node.inputs] if node else []
    return pieces if all(piece.type.is_static for piece in pieces) else []


def read_one(x: Tensor, low: int = 0, *, saturate: bool = False) -> Dim:
    x.builder.facts.equal(x.type.size, 1, because=f"expected one number, but found {x.type}")
    (number,) = read(x.reshape(), low, saturate=saturate)
    if isinstance(number, int) and number < low and not saturate:
        raise ShapeError(f"expected a number of at least {low}, but found {number}")
    return number


def known(x: Tensor) -> list[Dim] | None:
    """The elements of an integer tensor, if that takes no reading at run time."""
    small = x.is_constant and x.type.size <= MOST_NUMBERS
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


def is_below_zero(dim: Dim) -> Dim:
    """1 if the dimension is negative, and otherwise 0."""
    return dims.minimum(dims.maximum(-dim, 0), 1)
