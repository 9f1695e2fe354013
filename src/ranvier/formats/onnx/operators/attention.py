"""The standard's Attention and RotaryEmbedding, and ONNX Runtime's RotaryEmbedding."""

from __future__ import annotations

import math

from ranvier import ops
from ranvier.formats.onnx.operator import Item, OnnxOperator, lowers
from ranvier.formats.recipes.attention import (
    Band,
    join_heads,
    readable,
    rotate,
    split_heads,
    with_scale,
)
from ranvier.formats.recipes.elementary import widened
from ranvier.formats.recipes.movement import pad_axis
from ranvier.graph.dims import Dim
from ranvier.graph.errors import ModelError, UnsupportedError
from ranvier.graph.types import DType, boolean, i64, is_float
from ranvier.ops.attending import attend, spell_out
from ranvier.ops.attention import Operands
from ranvier.ops.tensor import Tensor


@lowers("Attention")
def attention(op: OnnxOperator) -> list[Item]:
    query = _by_head(op, op[0], "q_num_heads")
    key, value = (_by_head(op, op[position], "kv_num_heads") for position in (1, 2))
    past_key, past_value, lengths = op.optional(4), op.optional(5), op.optional(6)
    if (past_key is None) != (past_value is None):
        raise ModelError("past_key and past_value must be given together")
    if lengths and past_key:
        raise ModelError("nonpad_kv_seqlen cannot be given together with past_key")
    start = query.like(0, i64)
    if past_key and past_value:
        start = start.like(past_key.type.expect_rank(4)[2])
        key, value = past_key.concat([key], 2), past_value.concat([value], 2)
    if lengths:
        # An item's queries are the last of its keys.
        lengths = lengths.cast(i64).reshape(query.shape[0], 1, 1, 1)
        start = lengths - query.shape[2]

    dtype = _working_type(op, widened(query).dtype)
    wide, scale = with_scale(query.cast(dtype), op.real("scale", 0))
    spans = _band(op).spans(start + start.iota(query.shape[2], i64).unsqueeze(1), lengths)
    bias = _bias(op.optional(3), dtype, key.shape[2])
    given = Operands(wide, readable(key, dtype), readable(value, dtype), *spans, bias=bias)
    core = ops.Attention(
        scale,
        cap=op.real("softcap", 0),
        outside=None if lengths else -math.inf,
        zeroes="empty" if given.extras else "none",
    )
    context = attend(core, given).cast(query.dtype)
    context = join_heads(context) if op[0].rank == 3 else context.move_axis(1, 2)
    mode = op.integer("qk_matmul_output_mode", 0)
    if not 0 <= mode <= 3:
        raise ModelError(f"qk_matmul_output_mode must be 0 to 3, but is {mode}")
    shown = spell_out(core, given)[1 + mode].cast(query.dtype) if op.wants(3) else None
    return [context, key, value, shown]


def _by_head(op: OnnxOperator, x: Tensor, attribute: str) -> Tensor:
    """The operand as (batch, heads, length, width)."""
    heads, facts = op.integer(attribute, 0), op.builder.facts
    if op[0].rank == 4:
        have = x.type.expect_rank(4)[1]
        facts.equal(have, heads or have, because=f"the heads must be as many as {attribute}")
        return x
    if heads < 1:
        raise ModelError(f"operands of rank 3 need a positive {attribute}")
    return split_heads(x, heads).move_axis(2, 1)


def _working_type(op: OnnxOperator, least: DType) -> DType:
    """A narrow type only allows the softmax to be less exact."""
    asked = op.dtype("softmax_precision", least)
    if not is_float(asked):
        raise ModelError(f"softmax_precision must be a float type, but is {asked}")
    return asked if asked.itemsize > least.itemsize else least


def _band(op: OnnxOperator) -> Band:
    left, right = (op.integer(f"{side}_window_size", -1) for side in ("left", "right"))
    if min(left, right) < -1:
        raise ModelError(f"window sizes start at -1, but are {left} and {right}")
    right = 0 if op.flag("is_causal") else right
    return Band(left if left >= 0 else None, right if right >= 0 else None)


def _bias(mask: Tensor | None, dtype: DType, keys: Dim) -> Tensor | None:
    """A mask that is too short hides the remaining keys."""
    if mask is None:
        return None
    bias = mask.like(0, dtype).where(mask, -math.inf) if mask.dtype == boolean else mask.cast(dtype)
    if bias.rank == 0:
        return bias
    missing = keys - bias.shape[-1]
    bias.builder.facts.require(missing >= 0, because="a mask cannot be longer than the keys")
    return pad_axis(bias, -1, 0, missing, -math.inf)


@lowers("RotaryEmbedding", ranks=[(3, 4)])
def rotary_embedding(op: OnnxOperator) -> Tensor:
    cos, sin = op[1], op[2]
    if positions := op.optional(3):
        cos, sin = cos.gather(positions, 0), sin.gather(positions, 0)
    rotated = _rotated(op, cos, sin, op.integer("num_heads", 0))
    width = op[0].shape[-1] // (op.integer("num_heads") if op[0].rank == 3 else 1)
    turned = op.integer("rotary_embedding_dim", 0) or width
    op.builder.facts.equal(2 * cos.shape[2], turned, because="each pair needs one angle")
    return rotated


@lowers("com.microsoft.RotaryEmbedding", ranks=[(3, 4), (0, 1, 2), 2, 2], no_effect=["scale"])
def rotary_embedding_from_tables(op: OnnxOperator) -> Tensor:
    """ONNX Runtime ignores the scale."""
    if op.flag("is_packed_batching"):
        raise UnsupportedError("RotaryEmbedding must not have a packed batch")
    x, positions = op[0], op[1].cast(i64)
    if positions.rank < 2:
        positions = positions.reshape(1, 1) + x.iota(x.shape[-2], i64)
    pairs = op.integer("rotary_embedding_dim", 0) // 2 or op[2].shape[1]
    cos, sin = (op[i].slice(1, 0, pairs).gather(positions, 0) for i in (2, 3))
    op.require(pairs >= 1, because="there must be a pair to turn")
    return _rotated(op, cos, sin, op.integer("num_heads", 0) or x.shape[-1] // (2 * pairs))


def _rotated(op: OnnxOperator, cos: Tensor, sin: Tensor, heads: Dim) -> Tensor:
    """The angles are (batch, length, pairs)."""
    x, interleaved = op[0], op.flag("interleaved")
    cos.type.expect_rank(3)
    if x.rank == 4:
        rotated = rotate(x, cos.unsqueeze(1), sin.unsqueeze(1), interleaved=interleaved)
    else:
        x = split_heads(x, heads)
        rotated = rotate(x, cos.unsqueeze(2), sin.unsqueeze(2), interleaved=interleaved)
    return rotated.reshape(*op[0].shape)
