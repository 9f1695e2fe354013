"""Operators that move elements."""

from __future__ import annotations

from ranvier import ops
from ranvier.formats.recipes import movement
from ranvier.formats.tosa.elements import BLOCK_SCALED
from ranvier.formats.tosa.module import invalid
from ranvier.formats.tosa.operators.numbers import scalar
from ranvier.formats.tosa.operators.signatures import STORED, pairs
from ranvier.formats.tosa.operators.table import TosaOperator, operator
from ranvier.graph import dims
from ranvier.graph.dims import Shape
from ranvier.graph.errors import UnsupportedError
from ranvier.graph.types import show_shape
from ranvier.ops.tensor import Tensor

_INDEXED = pairs(STORED, "i32 i64")


def _expect_axes(x: Tensor) -> None:
    x.builder.facts.require(x.rank > 0, because="the operand cannot be a scalar")


def _stated_sizes(op: TosaOperator, shape: Tensor) -> Shape:
    """Sizes of which MLIR lets some be left unstated, as -1."""
    sizes = op.sizes(shape)
    if not op.rules.is_text or -1 not in sizes:
        return sizes
    cause = f"the -1 in {show_shape(sizes)} stands for a size that the file does not give"
    op.cannot_run(UnsupportedError(cause, remedy="export the model with that size"))
    return tuple(op.builder.fresh() if size == -1 else size for size in sizes)


@operator("concat", "T:r... -> T:r", STORED, draft=BLOCK_SCALED)
def concat(op: TosaOperator, first: Tensor, *others: Tensor) -> Tensor:
    return first.concat(others, op.axis(first))


@operator("pad", "T:r shape:2r T:1 -> T:r", STORED)
def pad(op: TosaOperator, x: Tensor, padding: Tensor, fill: Tensor) -> Tensor:
    _expect_axes(x)
    widths = _stated_sizes(op, padding)
    sides = list(zip(widths[::2], widths[1::2], strict=True))
    return x.pad(sides, scalar(op, fill, "the value to pad with"))


@operator("reshape", "T:* shape:r -> T:r", STORED, draft=BLOCK_SCALED)
def reshape(op: TosaOperator, x: Tensor, shape: Tensor) -> Tensor:
    sizes = op.sizes(shape)
    if sizes.count(-1) > 1:
        raise invalid(f"only one extent of {show_shape(sizes)} may be -1")
    because = f"the extents of {show_shape(sizes)} must be positive"
    op.require(*(size >= 1 for size in sizes if size != -1), because=because)
    return x.reshape(*sizes)


@operator("reverse", "T:r -> T:r", STORED, draft=BLOCK_SCALED)
def reverse(op: TosaOperator, x: Tensor) -> Tensor:
    return x.flip(op.axis(x))


@operator("slice", "T:r shape:r shape:r -> T:r", STORED, draft=BLOCK_SCALED)
def slice_(op: TosaOperator, x: Tensor, start: Tensor, size: Tensor) -> Tensor:
    _expect_axes(x)
    starts = op.sizes(start)
    sizes = tuple(
        extent - first if count == -1 and op.rules.is_text else count
        for extent, first, count in zip(x.shape, starts, op.sizes(size), strict=True)
    )
    because = f"the sizes of a slice, {show_shape(sizes)}, must be positive"
    op.require(*(count >= 1 for count in sizes), because=because)
    return x.apply(ops.Slice(starts, sizes, (1,) * x.rank))


@operator("tile", "T:r shape:r -> T:r", STORED, draft=BLOCK_SCALED)
def tile(op: TosaOperator, x: Tensor, multiples: Tensor) -> Tensor:
    _expect_axes(x)
    counts = _stated_sizes(op, multiples)
    because = f"the multiples {show_shape(counts)} must be positive"
    op.require(*(count >= 1 for count in counts), because=because)
    return movement.tile(x, counts)


@operator("transpose", "T:r -> T:r", STORED, draft=BLOCK_SCALED)
def transpose(op: TosaOperator, x: Tensor) -> Tensor:
    _expect_axes(x)
    return x.apply(ops.Transpose(op.integers("perms", x.rank)))


@operator("gather", "T:3 I:2 -> T:3", _INDEXED)
def gather(op: TosaOperator, values: Tensor, indices: Tensor) -> Tensor:
    return values.gather(indices, axis=1, batch_dims=1)


@operator("row_gather", "T:3 I:2 i32:1 -> T:3", draft=pairs(f"{STORED} {BLOCK_SCALED}", "i32 i64"))
def row_gather(op: TosaOperator, values: Tensor, indices: Tensor, row_count: Tensor) -> Tensor:
    (count,) = op.sizes(scalar(op, row_count, "the number of rows"))
    op.require(count >= 1, because="each index must give a row at least")
    rows = indices.unsqueeze(2) + indices.iota(count, indices.dtype)
    return gather(op, values, rows.reshape(indices.shape[0], indices.shape[1] * count))


@operator("scatter", "T:3 I:2 T:3 -> T:3", _INDEXED)
def scatter(op: TosaOperator, values: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    facts = op.builder.facts
    batch, count = facts.same_shape(
        indices.shape, updates.shape[:2], because="there must be one row of updates per index"
    )
    batch = op.equal(values.shape[0], batch, because="the batches must agree")
    channels = op.equal(values.shape[2], updates.shape[2], because="the channels must agree")
    rows = values.shape[1]
    because = f"{count} updates cannot go to different rows of {rows}"
    op.require(dims.at_least(rows, count), because=because)

    # With the batch folded into the rows, a wrong index could otherwise reach another item.
    inside = indices.compare(">=", 0) & indices.compare("<", rows)
    offsets = indices.iota(batch, indices.dtype).unsqueeze(1) * rows
    places = (indices + offsets).where(inside, -1).reshape(batch * count)
    table = values.reshape(batch * rows, channels)
    written = table.apply(ops.Scatter(), places, updates.reshape(batch * count, channels))
    return written.reshape(batch, rows, channels)
