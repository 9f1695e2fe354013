"""The attention that ONNX Runtime's optimizer and quantizer write in place of a spelled-out one."""

from __future__ import annotations

import numpy as np

from ranvier import ops
from ranvier.formats.onnx.operator import Item, OnnxOperator, lowers
from ranvier.formats.onnx.operators.linear import multiply
from ranvier.formats.onnx.operators.slicing import pieces
from ranvier.formats.recipes.attention import Band, join_heads, readable, split_heads, with_scale
from ranvier.formats.recipes.elementary import widened
from ranvier.graph.dims import Dim
from ranvier.graph.errors import ModelError, ShapeError, UnsupportedError
from ranvier.graph.types import f32, i64
from ranvier.ops.attending import attend, spell_out
from ranvier.ops.attention import Operands
from ranvier.ops.tensor import Tensor

_DOMAIN = "com.microsoft."


@lowers(_DOMAIN + "Attention", ranks=[3, 2])
def self_attention(op: OnnxOperator) -> list[Item]:
    projected = multiply(widened(op[0]), widened(op[1]))
    projected = projected + widened(op[2]) if op.has(2) else projected
    results = _among_projections(op, projected, op.optional(3), op.optional(4), op.optional(5))
    return [x.cast(op[0].dtype) for x in results]


@lowers(_DOMAIN + "QAttention", ranks=[3, 2])
def quantized_self_attention(op: OnnxOperator) -> list[Item]:
    sums = op.lower_as("MatMulInteger", op[0], op[1], op.optional(6), op.optional(7))
    projected = sums.cast(f32) * (op[3].cast(f32) * op[4].cast(f32)) + op[2].cast(f32)
    results = _among_projections(op, projected, op.optional(5), op.optional(8), None)
    return [x.cast(op[2].dtype) for x in results]


def _among_projections(
    op: OnnxOperator, x: Tensor, mask: Tensor | None, past: Tensor | None, bias: Tensor | None
) -> list[Tensor]:
    """Queries, keys and values lie side by side. A past and the present stack the last two."""
    if op.flag("do_rotary") or (past and op.flag("past_present_share_buffer")):
        raise UnsupportedError(
            f"{op.name} with do_rotary or a shared buffer is written for a GPU",
            remedy="use the model as it was before ONNX Runtime optimized it",
        )
    op.no_effect("past_present_share_buffer", "rotary_embedding_dim", 6)
    widths: list[Dim] = [*op.several("qkv_hidden_sizes", int, [])] or [x.shape[2] // 3] * 3
    op.require(len(widths) == 3, because="attention needs three widths")
    heads = op.integer("num_heads")
    query, key, value = (split_heads(part, heads).move_axis(2, 1) for part in pieces(x, 2, widths))
    start: Dim = 0
    if past:
        start = past.type.expect_rank(5)[3]
        past_key, past_value = (part.squeeze(0) for part in pieces(widened(past), 0, [1, 1]))
        key, value = past_key.concat([key], 2), past_value.concat([value], 2)
    context = join_heads(attend(*_masked(op, Operands(query, key, value), start, mask, bias)))
    if not op.wants(1):
        return [context]
    return [context, key.unsqueeze(0).concat([value.unsqueeze(0)], 0)]


@lowers(_DOMAIN + "MultiHeadAttention", ranks=[(3, 5), (3, 4, 5), (3, 4), 1])
def multi_head_attention(op: OnnxOperator) -> list[Item]:
    query, key, value = _heads(op)
    if op.has(6) != op.has(7):
        raise ModelError("past_key and past_value must be given together")
    start: Dim = 0
    kept = key, value
    if op.has(6) and op.has(8):
        # The past is a buffer of fixed capacity, which holds this many.
        (start,) = op.builder.read_sizes(op[8].reshape(1).value, 0)
        update = ops.UpdateSlice((0, 0, start, 0))
        kept = op[6].apply(update, key), op[7].apply(update, value)
        key, value = (x.slice(2, 0, start + key.shape[2]) for x in kept)
    elif op.has(6):
        start = op[6].type.expect_rank(4)[2]
        key, value = kept = op[6].concat([key], 2), op[7].concat([value], 2)
    op.no_effect(8)
    wide = Operands(widened(query), *(readable(x, widened(query).dtype) for x in (key, value)))
    core, given = _masked(op, wide, start, op.optional(4), op.optional(5))
    shown = spell_out(core, given).masked.cast(query.dtype) if op.wants(3) else None
    return [join_heads(attend(core, given).cast(query.dtype)), *kept, shown]


def _heads(op: OnnxOperator) -> list[Tensor]:
    """The queries, keys and values as (batch, heads, length, width), with their biases."""
    heads = op.integer("num_heads")

    def unpacked(x: Tensor, count: int) -> list[Tensor]:
        return [part.squeeze(3) for part in pieces(x, 3, [1] * count)]

    is_cached = op.has(1) and op[1].rank == 4
    if op[0].rank == 5:
        parts = unpacked(op[0], 3)
    elif is_cached:
        parts = [split_heads(op[0], heads), op[1].move_axis(1, 2), op[2].move_axis(1, 2)]
    elif op[1].rank == 5:
        parts = [split_heads(op[0], heads), *unpacked(op[1], 2)]
    else:
        parts = [split_heads(op[position], heads) for position in range(3)]
    for part in parts:
        found = part.type.expect_rank(4)[2]
        op.builder.facts.equal(found, heads, because="the heads must be as many as num_heads")
    if op.has(3):
        biases = pieces(op[3], 0, [heads * part.shape[3] for part in parts])
        # Keys and values that come from a cache have had theirs.
        for i in range(1 if is_cached else 3):
            parts[i] = parts[i] + biases[i].reshape(*parts[i].shape[2:])
    return [part.move_axis(2, 1) for part in parts]


def _masked(
    op: OnnxOperator, given: Operands[Tensor], start: Dim, mask: Tensor | None, bias: Tensor | None
) -> tuple[ops.Attention, Operands[Tensor]]:
    """`start` is the first query's position among the keys."""
    query, scale = with_scale(given.query, op.real("scale", 0))
    penalty, bias = query.like(op.real("mask_filter_value", -10000)), bias and widened(bias)
    if mask:
        penalties = penalty.where(_hidden_keys(mask, query.shape[0], given.key.shape[2]), 0)
        bias = penalties + bias if bias else penalties
    band = Band(after=0 if op.flag("unidirectional") else None)
    _, end = band.spans(query.iota(query.shape[2], i64).unsqueeze(1) + start)
    core = ops.Attention(scale, outside=float(np.finfo(f32).min))
    return core, given._replace(query=query, end=end, bias=bias)


def _hidden_keys(mask: Tensor, batch: Dim, keys: Dim) -> Tensor:
    """The mask has a flag for each key, or for each query and key.

    A vector has each item's end, and then perhaps each one's start.
    """
    if mask.rank in (2, 3):
        return (mask.unsqueeze(1) if mask.rank == 2 else mask).unsqueeze(1).compare("<=", 0)
    if mask.rank != 1:
        raise ShapeError(f"a mask must have 1 to 3 dimensions, but is {mask.type}")
    places = mask.iota(keys, mask.dtype)
    if mask.shape[0] != 2 * batch:
        return places.compare(">=", mask.reshape(batch, 1, 1, 1))
    ends, starts = (half.reshape(batch, 1, 1, 1) for half in pieces(mask, 0, [batch, batch]))
    return places.compare(">=", ends) | places.compare("<", starts)
