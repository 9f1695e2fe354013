"""Scaled dot-product attention as one operator, so that no device need store its scores."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple, TypeVar

import numpy as np

from ranvier.graph import dims
from ranvier.graph.dims import Dim, Shape
from ranvier.graph.facts import Facts
from ranvier.graph.op import PYTHON_STEP, Op
from ranvier.graph.types import Array, DType, TensorType, boolean, f16, f32, i32, is_float
from ranvier.ops.elementwise import widened
from ranvier.ops.reduction import precise

T = TypeVar("T")


class Operands(NamedTuple, Generic[T]):
    """The first three are (batch, heads, length, width). The others broadcast to the scores,
    which are (batch, the query's heads, queries, keys).
    """

    query: T
    # Neighbouring heads of the query may share one head of these. Beside a query of float32 they
    # may be float16, so that a cache of that type is read as it lies.
    key: T
    value: T
    # A query's span is the keys from `first` up to `end`. Both are int32 of (batch, 1, queries, 1),
    # and may lie beyond the keys. Causal and sliding windows and valid lengths are all spans.
    first: T | None = None
    end: T | None = None
    # Where this is false, `fill` replaces the score.
    mask: T | None = None
    # Added to the scores after that.
    bias: T | None = None
    # One more score for each head, which takes its share of the weight but has no value.
    sink: T | None = None

    @property
    def extras(self) -> dict[str, T]:
        """Those of the optional operands that are given, in order."""
        named = zip(self._fields[3:], self[3:], strict=True)
        return {name: operand for name, operand in named if operand is not None}


@dataclass(frozen=True)
class Attention(Op):
    """`softmax(query @ keyᵀ * scale) @ value`, as (batch, queries, heads, width).

    `extras` names the optional `Operands` that follow the first three. A positive `cap` bounds the
    scores smoothly, before they are masked.

    The keys outside a query's span do not exist for it if `outside` is None. Otherwise `outside`
    is their bias, as if it were in a stored mask: a NaN among them spoils the row, and a row of
    nothing but finite penalties still has weights. With `replaces`, it is their whole score.

    A softmax is NaN for a row whose keys are all hidden or minus infinity, and for one that
    holds NaN or infinity. With `zeroes`, the first kind gives zeros, or both have zero weights.
    """

    scale: float
    extras: tuple[str, ...] = ()
    cap: float = 0.0
    fill: float = -math.inf
    outside: float | None = None
    replaces: bool = False
    zeroes: Literal["none", "empty", "undefined"] = "none"

    def named(self, operands: Sequence[T]) -> Operands[T]:
        query, key, value, *rest = operands
        return Operands(query, key, value, **dict(zip(self.extras, rest, strict=True)))

    def infer(self, facts: Facts, *operands: TensorType) -> TensorType:
        given = self.named(operands)
        query, key, value = given.query, given.key, given.value
        batch, heads, queries, depth = query.expect_rank(4)
        _, shared, keys, _ = key.expect_rank(4)
        width = value.expect_rank(4)[3]
        facts.require(is_float(query.dtype), because=f"attention takes floats, not {query.dtype}")
        for cached in (key, value):
            if (query.dtype, cached.dtype) != (f32, f16):
                cached.expect_dtype(query.dtype)
        facts.same_shape(key.shape[:3], value.shape[:3], because="each key needs a value")
        facts.equal(batch, key.shape[0], because="queries and keys must have one batch")
        facts.equal(depth, key.shape[3], because="queries and keys must be equally wide")
        facts.require(shared >= 1, because="there must be a head")
        facts.equal(heads % shared, 0, because="the keys' heads must divide the queries'")
        scores, spans = (batch, heads, queries, keys), (batch, 1, queries, 1)
        expected: dict[str, tuple[DType, Shape]] = {
            "first": (i32, spans),
            "end": (i32, spans),
            "mask": (boolean, scores),
            "bias": (query.dtype, scores),
            "sink": (query.dtype, (1, heads, 1, 1)),
        }
        for name, extra in given.extras.items():
            dtype, shape = expected[name]
            extra.expect_dtype(dtype)
            fits = map(dims.one_or_equals, extra.expect_rank(4), shape)
            facts.require(*fits, because=f"a {name} of type {extra} must broadcast to the scores")
        return query.with_shape(batch, queries, heads, width)

    def multiply_accumulates(self, *operands: TensorType, result: TensorType) -> Dim:
        query, key, value = operands[:3]
        return dims.product(query.shape[:3]) * key.shape[2] * (key.shape[3] + value.shape[3])

    def reference_work(self, *operands_and_results: TensorType) -> Dim:
        *operands, result = operands_and_results
        rows = dims.product(result.shape[:2])
        return self.multiply_accumulates(*operands, result=result) + rows * 16 * PYTHON_STEP

    def reference(self, *operands: Array) -> Array:
        given = self.named(operands)
        (batch, heads, queries, _), keys = given.query.shape, given.key.shape[2]
        result = np.empty((batch, queries, heads, given.value.shape[3]), given.query.dtype)
        scores = batch, heads, queries, keys
        for item in range(batch):
            key, value = precise(given.key[item]), precise(given.value[item])
            for row in range(queries):
                extras = {
                    name: np.broadcast_to(extra, (*scores[:3], extra.shape[3]))[item, :, row]
                    for name, extra in given.extras.items()
                }
                query = given.query[item, :, row]
                result[item, row] = self._row(Operands(query, key, value, **extras))
        return result

    def _row(self, given: Operands[Array]) -> Array:
        """The result for one query's heads."""
        query, key, value = given.query, given.key, given.value
        (heads, depth), (shared, keys, width) = query.shape, value.shape
        grouped = precise(query).reshape(shared, heads // shared, depth)
        products = (grouped @ key.swapaxes(1, 2)).reshape(heads, keys)
        # A large penalty swallows a score just as it does in a stored tensor of this type.
        scores = products.astype(widened(query).dtype) * self.scale
        if self.cap > 0:
            scores = np.tanh(scores / self.cap) * self.cap
        if given.mask is not None:
            scores = np.where(given.mask, scores, self.fill)
        first = 0 if given.first is None else given.first[:1].sum()
        end = keys if given.end is None else given.end[:1].sum()
        is_inside = (first <= np.arange(keys)) & (np.arange(keys) < end)
        bias = np.zeros((), scores.dtype) if given.bias is None else widened(given.bias)
        if self.outside is None:
            scores, value = (scores + bias)[:, is_inside], value[:, is_inside]
        else:
            outside = np.full_like(scores, self.outside)
            others = outside if self.replaces else scores + outside
            scores = np.where(is_inside, scores + bias, others)
        sink = np.full((heads, 1), -np.inf) if given.sink is None else given.sink
        logits = np.hstack([precise(scores), precise(sink)])
        peak = logits.max(1, keepdims=True)
        powers = np.exp(logits - peak)
        weights = powers[:, :-1] / powers.sum(1, keepdims=True)
        if self.zeroes == "undefined":
            weights[np.isnan(weights)] = 0
        context = weights.reshape(*grouped.shape[:2], value.shape[1]) @ value
        context = context.reshape(heads, width)
        if self.zeroes == "undefined" or not keys:
            return np.asarray(context)
        return np.where(peak == -np.inf, 0 if self.zeroes == "empty" else np.nan, context)
