"""Operators that move elements."""

from __future__ import annotations

from ranvier import ops
from ranvier.formats.recipes import movement
from ranvier.formats.tosa.operators.numbers import scalar
from ranvier.formats.tosa.operators.table import STORED, Site, invalid, operator, pairs
from ranvier.graph import dims
from ranvier.graph.dims import Shape
from ranvier.graph.errors import UnsupportedError
from ranvier.graph.types import show_shape
from ranvier.ops.tensor import Tensor

_INDEXED = pairs(STORED, "i32 i64")


def _expect_axes(x: Tensor) -> None:
    x.builder.facts.require(x.rank > 0, because="the operand cannot be a scalar")


def _stated_sizes(site: Site, shape: Tensor) -> Shape:
    """Sizes of which MLIR lets some be left unstated, as -1."""
    sizes = site.sizes(shape)
    if not site.rules.is_text or -1 not in sizes:
        return sizes
    cause = f"the -1 in {show_shape(sizes)} stands for a size that the file does not give"
    site.cannot_run(UnsupportedError(cause, remedy="export the model with that size"))
    return tuple(site.builder.fresh() if size == -1 else size for size in sizes)


@operator("concat", "T:r... -> T:r", STORED)
def concat(site: Site, first: Tensor, *others: Tensor) -> Tensor:
    return first.concat(others, site.axis(first))


@operator("pad", "T:r shape:2r T:1 -> T:r", STORED)
def pad(site: Site, x: Tensor, padding: Tensor, fill: Tensor) -> Tensor:
    _expect_axes(x)
    widths = _stated_sizes(site, padding)
    sides = list(zip(widths[::2], widths[1::2], strict=True))
    return x.pad(sides, scalar(site, fill, "the value to pad with"))


@operator("reshape", "T:* shape:r -> T:r", STORED)
def reshape(site: Site, x: Tensor, shape: Tensor) -> Tensor:
    sizes = site.sizes(shape)
    if sizes.count(-1) > 1:
        raise invalid(f"only one extent of {show_shape(sizes)} may be -1")
    because = f"the extents of {show_shape(sizes)} must be positive"
    site.require(*(size >= 1 for size in sizes if size != -1), because=because)
    return x.reshape(*sizes)


@operator("reverse", "T:r -> T:r", STORED)
def reverse(site: Site, x: Tensor) -> Tensor:
    return x.flip(site.axis(x))


@operator("slice", "T:r shape:r shape:r -> T:r", STORED)
def slice_(site: Site, x: Tensor, start: Tensor, size: Tensor) -> Tensor:
    _expect_axes(x)
    starts = site.sizes(start)
    sizes = tuple(
        extent - first if count == -1 and site.rules.is_text else count
        for extent, first, count in zip(x.shape, starts, site.sizes(size), strict=True)
    )
    because = f"the sizes of a slice, {show_shape(sizes)}, must be positive"
    site.require(*(count >= 1 for count in sizes), because=because)
    return x.apply(ops.Slice(starts, sizes, (1,) * x.rank))


@operator("tile", "T:r shape:r -> T:r", STORED)
def tile(site: Site, x: Tensor, multiples: Tensor) -> Tensor:
    _expect_axes(x)
    counts = _stated_sizes(site, multiples)
    because = f"the multiples {show_shape(counts)} must be positive"
    site.require(*(count >= 1 for count in counts), because=because)
    return movement.tile(x, counts)


@operator("transpose", "T:r -> T:r", STORED)
def transpose(site: Site, x: Tensor) -> Tensor:
    _expect_axes(x)
    return x.apply(ops.Transpose(site.integers("perms", x.rank)))


@operator("gather", "T:3 I:2 -> T:3", _INDEXED)
def gather(site: Site, values: Tensor, indices: Tensor) -> Tensor:
    return values.gather(indices, axis=1, batch_dims=1)


@operator("scatter", "T:3 I:2 T:3 -> T:3", _INDEXED)
def scatter(site: Site, values: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    facts = site.builder.facts
    batch, count = facts.same_shape(
        indices.shape, updates.shape[:2], because="there must be one row of updates per index"
    )
    batch = site.equal(values.shape[0], batch, because="the batches must agree")
    channels = site.equal(values.shape[2], updates.shape[2], because="the channels must agree")
    rows = values.shape[1]
    because = f"{count} updates cannot go to different rows of {rows}"
    site.require(dims.at_least(rows, count), because=because)

    # With the batch folded into the rows, a wrong index could otherwise reach another item.
    inside = indices.compare(">=", 0) & indices.compare("<", rows)
    offsets = indices.iota(batch, indices.dtype).unsqueeze(1) * rows
    places = (indices + offsets).where(inside, -1).reshape(batch * count)
    table = values.reshape(batch * rows, channels)
    written = table.apply(ops.Scatter(), places, updates.reshape(batch * count, channels))
    return written.reshape(batch, rows, channels)
