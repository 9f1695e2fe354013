"""`Attention` on tensors: as the one operator, or spelled out in simpler ones."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import NamedTuple

from ranvier import ops
from ranvier.graph import dims
from ranvier.ops.attention import Operands
from ranvier.ops.tensor import Tensor


class Stages(NamedTuple):
    """The operator's result, and the (batch, heads, queries, keys) on the way to it."""

    context: Tensor
    scores: Tensor
    capped: Tensor
    masked: Tensor
    weights: Tensor


def attend(op: ops.Attention, given: Operands[Tensor]) -> Tensor:
    """The optional operands may have fewer than four axes."""
    extras = [x.reshape(*[1] * (4 - x.rank), *x.shape) for x in given.extras.values()]
    op = replace(op, extras=tuple(given.extras))
    return given.query.apply(op, given.key, given.value, *extras)


def spell_out(op: ops.Attention, given: Operands[Tensor]) -> Stages:
    """For a model that wants to see the scores, and for sizes or types that no kernel takes."""
    key, value = (x.cast(given.query.dtype) for x in (given.key, given.value))
    scores = _by_shared_head(given.query, key.move_axis(2, 3)) * op.scale
    capped = (scores / op.cap).unary("tanh") * op.cap if op.cap > 0 else scores
    masked = _masked(op, given, capped)
    logits = masked
    if given.sink:
        logits = masked.concat([given.sink.broadcast_to(*masked.shape[:3], 1)], 3)
    weights = logits.apply(ops.Softmax()).slice(3, 0, masked.shape[3])
    if op.zeroes == "undefined":
        weights = weights.where(weights.compare("==", weights), 0)
    context = _by_shared_head(weights, value)
    if op.zeroes == "empty":
        # The softmax of such a row is NaN, which stays within that row of the context.
        sees_key = logits.compare("!=", -math.inf).reduce("max", [3])
        context, weights = context.where(sees_key, 0), weights.where(sees_key, 0)
    return Stages(context.move_axis(1, 2), scores, capped, masked, weights)


def _masked(op: ops.Attention, given: Operands[Tensor], scores: Tensor) -> Tensor:
    if given.mask:
        scores = scores.where(given.mask, op.fill)
    biased = scores + given.bias if given.bias else scores
    places = scores.iota(scores.shape[3])
    bounds = [places.compare(">=", given.first)] if given.first else []
    bounds += [places.compare("<", given.end)] if given.end else []
    if not bounds:
        return biased
    is_inside = functools.reduce(Tensor.__and__, bounds)
    if op.outside is None:
        return biased.where(is_inside, -math.inf)
    return biased.where(is_inside, op.outside if op.replaces else scores + op.outside)


def _by_shared_head(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`. The heads of `a` that share one of `b` are more rows, so `b` is not repeated."""
    batch, heads, rows, depth = a.shape
    if heads == b.shape[1]:
        return a.apply(ops.MatMul(), b)
    stacked = a.reshape(batch, b.shape[1], dims.floor_divide(heads, b.shape[1]) * rows, depth)
    return stacked.apply(ops.MatMul(), b).reshape(batch, heads, rows, b.shape[3])
