"""Scaled dot-product attention, on floats of shape (batch, heads, length, width)."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from ranvier import ops
from ranvier.graph import dims
from ranvier.graph.dims import Dim, Shape
from ranvier.graph.types import DType, boolean, i64
from ranvier.ops.tensor import Tensor


class Band(NamedTuple):
    """How many keys before and after its own position a query sees. None is all of them."""

    before: int | None = None
    after: int | None = None


class Masking(NamedTuple):
    """What hides keys from queries.

    `mask` broadcasts against the scores: a boolean one is true for the keys that count, and a
    float one is added. `past` keys come before the first query. With `lengths`, each item has only
    that many keys, and its queries are the last of them.
    """

    mask: Tensor | None = None
    band: Band = Band()
    past: Dim = 0
    lengths: Tensor | None = None


class Stages(NamedTuple):
    """The result, and the (batch, heads, queries, keys) on the way to it."""

    context: Tensor
    scores: Tensor
    capped: Tensor
    masked: Tensor
    weights: Tensor


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    scale: Tensor | float,
    cap: float,
    masking: Masking,
    softmax_type: DType,
) -> Stages:
    """Neighbouring heads may share their keys and values. A query that sees no key gives zeros.

    A positive `cap` bounds the scores smoothly, before they are masked.
    """
    facts, (batch, heads, _, _) = query.builder.facts, query.shape
    shared = key.shape[1]
    facts.same_shape(key.shape[:3], value.shape[:3], because="each key needs a value")
    facts.equal(batch, key.shape[0], because="queries and keys must have one batch")
    facts.require(shared >= 1, because="there must be a head")
    facts.equal(heads % shared, 0, because="the keys' heads must divide the queries'")

    scores = _by_shared_head(query, key.move_axis(2, 3)) * scale
    capped = (scores / cap).unary("tanh") * cap if cap > 0 else scores
    bias = _bias(masking, scores)
    masked = capped + bias if bias else capped
    weights = masked.cast(softmax_type).apply(ops.Softmax()).cast(query.dtype)
    context = _by_shared_head(weights, value)
    if bias and _may_hide_every_key(masking):
        # The softmax of such a row is NaN, which stays within that row of the context.
        sees_key = bias.compare("!=", -math.inf).reduce("max", [-1] if bias.rank else [])
        context, weights = context.where(sees_key, 0), weights.where(sees_key, 0)
    return Stages(context, scores, capped, masked, weights)


def _by_shared_head(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`. The heads of `a` that share one of `b` are more rows, so `b` is not repeated."""
    batch, heads, rows, depth = a.shape
    if heads == b.shape[1]:
        return a.apply(ops.MatMul(), b)
    stacked = a.reshape(batch, b.shape[1], dims.floor_divide(heads, b.shape[1]) * rows, depth)
    return stacked.apply(ops.MatMul(), b).reshape(batch, heads, rows, b.shape[3])


def _may_hide_every_key(masking: Masking) -> bool:
    return bool(masking.mask or masking.lengths) or masking.band.before is not None


def _bias(masking: Masking, scores: Tensor) -> Tensor | None:
    """What is added to the scores: minus infinity for a hidden key."""
    mask, added, conditions = masking.mask, scores.like(0), _conditions(masking, scores)
    if mask:
        _check_broadcasts(mask, scores.shape)
        if mask.dtype == boolean:
            conditions.append(mask)
        else:
            added = mask
    if not conditions:
        return mask
    return added.where(functools.reduce(Tensor.__and__, conditions), -math.inf)


def _check_broadcasts(mask: Tensor, shape: Shape) -> None:
    pairs = zip(reversed(mask.shape), reversed(shape), strict=False)
    mask.builder.facts.require(
        mask.rank <= len(shape),
        *(dims.one_or_equals(have, want) for have, want in pairs),
        because=f"a mask of type {mask.type} must broadcast to the scores",
    )


def _conditions(masking: Masking, scores: Tensor) -> list[Tensor]:
    """What a key's position must meet, for each query."""
    batch, _, queries, keys = scores.shape
    places, first = scores.iota(keys, i64), scores.like(masking.past, i64)
    conditions = []
    if masking.lengths:
        lengths = masking.lengths.cast(i64).reshape(batch, 1, 1, 1)
        conditions.append(places.compare("<", lengths))
        first = lengths - queries
    ahead = places - (first + scores.iota(queries, i64).unsqueeze(1))
    if masking.band.before is not None:
        conditions.append(ahead.compare(">=", -masking.band.before))
    if masking.band.after is not None:
        conditions.append(ahead.compare("<=", masking.band.after))
    return conditions
