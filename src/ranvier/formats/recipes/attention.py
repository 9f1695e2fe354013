"""What surrounds attention: heads, windows, rotary positions and a cache."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ranvier import ops
from ranvier.formats.recipes.elementary import rsqrt, widened
from ranvier.formats.recipes.movement import pad_axis
from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.graph.errors import ShapeError
from ranvier.graph.limits import MAX_EXTENT
from ranvier.graph.types import DType, f16, f32, i32, i64
from ranvier.ops.tensor import Tensor


class Band(NamedTuple):
    """How many keys before and after its own position a query sees. None is all of them."""

    before: int | None = None
    after: int | None = None

    def spans(
        self, positions: Tensor, lengths: Tensor | None = None
    ) -> tuple[Tensor | None, Tensor | None]:
        """The first key and the end for queries at these positions, in items of these lengths."""
        first, end, wide = None, lengths and lengths.cast(i64), positions.cast(i64)
        if self.before is not None:
            first = wide - min(self.before, MAX_EXTENT)
        if self.after is not None:
            reach = wide + (min(self.after, MAX_EXTENT) + 1)
            end = reach.binary("min", end) if end else reach
        return first and _as_bound(first), end and _as_bound(end)


def _as_bound(x: Tensor) -> Tensor:
    return x.clamp(0, MAX_EXTENT).cast(i32)


def split_heads(x: Tensor, heads: Dim) -> Tensor:
    """(batch, length, features) as (batch, length, heads, width)."""
    batch, length, features = x.type.expect_rank(3)
    x.builder.facts.require(heads >= 1, because="there must be a head")
    because = f"{heads} heads must divide {features} features"
    x.builder.facts.equal(features % heads, 0, because=because)
    return x.reshape(batch, length, heads, features // heads)


def join_heads(x: Tensor) -> Tensor:
    batch, length, heads, width = x.shape
    return x.reshape(batch, length, heads * width)


def with_scale(query: Tensor, scale: float) -> tuple[Tensor, float]:
    """A scale of zero stands for one over the root of the width, which may not be known yet."""
    width = query.shape[3]
    if scale or isinstance(width, int):
        return query, scale or 1 / math.sqrt(max(dims.typical(width), 1))
    return query * rsqrt(query.like(width)), 1.0


def readable(cached: Tensor, dtype: DType) -> Tensor:
    """Keys or values in a type that attention takes beside queries of this one."""
    return cached if (dtype, cached.dtype) == (f32, f16) else cached.cast(dtype)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool) -> Tensor:
    """Turn pairs of the leading features by angles that broadcast against the other axes.

    A pair is two neighbours, or else one from each half of those features.
    """
    *rows, width = x.shape
    pairs, facts = cos.shape[-1], x.builder.facts
    facts.same_shape(cos.shape, sin.shape, because="each cosine needs a sine")
    facts.require(2 * pairs <= width, because=f"{width} features have no {pairs} pairs to turn")
    axis, shape = (-1, (pairs, 2)) if interleaved else (-2, (2, pairs))
    paired = widened(x.slice(-1, 0, 2 * pairs)).reshape(*rows, *shape)
    cos, sin = (part.cast(paired.dtype).unsqueeze(axis) for part in (cos, sin))
    signs = np.array([-1, 1]).reshape(2, *[1] * (-1 - axis))
    turned = paired * cos + paired.flip(axis) * (sin * signs)
    turned = turned.cast(x.dtype).reshape(*rows, 2 * pairs)
    if 2 * pairs == width:
        return turned
    return turned.concat([x.slice(-1, 2 * pairs, width - 2 * pairs)], -1)


def write_cache(cache: Tensor, new: Tensor, starts: Tensor, capacity: Dim) -> Tensor:
    """A cache of (batch, heads, length, width), lengthened, with new entries from each start on.

    They are (batch, count, heads, width). A cache that has the capacity is updated in place.
    """
    if cache.rank != 4:
        raise ShapeError(f"a cache must have 4 dimensions, but is {cache.type}")
    batch, count, heads, width = new.shape
    cache.builder.facts.same_shape(
        cache.type.with_extent(2, 0).shape,
        (batch, heads, 0, width),
        because="a cache must have the batch and the heads of what is added to it",
    )
    roomy = pad_axis(cache, 2, 0, capacity - cache.shape[2])
    places = starts.cast(i64).reshape(batch, 1, 1) + new.iota(count, i64).unsqueeze(1)
    rows = new.iota(batch * heads, i64).reshape(batch, 1, heads) * capacity + places
    # Otherwise a place past the capacity would be one of the next head's.
    rows = rows.where(places.compare(">=", 0) & places.compare("<", capacity), -1)
    added = batch * count * heads
    table = roomy.reshape(batch * heads * capacity, width)
    table = table.apply(ops.Scatter(), rows.reshape(added), new.reshape(added, width))
    return table.reshape(batch, heads, capacity, width)
