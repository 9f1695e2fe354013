"""The standard's Attention: this reads the operator, and `recipes.attention` has the arithmetic."""

from __future__ import annotations

import math

from ranvier.formats.onnx.operator import Item, OnnxOperator, lowers
from ranvier.formats.recipes.attention import Band, Masking, attend
from ranvier.formats.recipes.elementary import rsqrt, widened
from ranvier.formats.recipes.movement import pad_axis
from ranvier.graph.dims import Dim
from ranvier.graph.errors import ModelError
from ranvier.graph.types import DType, boolean, is_float
from ranvier.ops.tensor import Tensor


@lowers("Attention")
def attention(op: OnnxOperator) -> list[Item]:
    query = _by_head(op, op[0], "q_num_heads")
    key, value = (_by_head(op, op[position], "kv_num_heads") for position in (1, 2))
    past_key, past_value = op.optional(4), op.optional(5)
    if (past_key is None) != (past_value is None):
        raise ModelError("past_key and past_value must be given together")
    past: Dim = 0
    if past_key and past_value:
        past = past_key.type.expect_rank(4)[2]
        key, value = past_key.concat([key], 2), past_value.concat([value], 2)

    wide = widened(query)
    stages = attend(
        wide,
        key.cast(wide.dtype),
        value.cast(wide.dtype),
        scale=op.real("scale", 0) or rsqrt(wide.like(query.shape[3])),
        cap=op.real("softcap", 0),
        masking=_masking(op, wide, key.shape[2], past),
        softmax_type=_softmax_type(op, wide),
    )
    context = stages.context.cast(query.dtype)
    if op[0].rank == 3:
        batch, heads, length, width = context.shape
        context = context.move_axis(1, 2).reshape(batch, length, heads * width)
    shown = [stages.scores, stages.capped, stages.masked, stages.weights]
    mode = op.integer("qk_matmul_output_mode", 0)
    if not 0 <= mode < len(shown):
        raise ModelError(f"qk_matmul_output_mode must be 0 to 3, but is {mode}")
    return [context, key, value, shown[mode].cast(query.dtype)]


def _by_head(op: OnnxOperator, x: Tensor, attribute: str) -> Tensor:
    """The operand as (batch, heads, length, width)."""
    heads, facts = op.integer(attribute, 0), op.builder.facts
    if op[0].rank == 4:
        have = x.type.expect_rank(4)[1]
        facts.equal(have, heads or have, because=f"the heads must be as many as {attribute}")
        return x
    batch, length, features = x.type.expect_rank(3)
    if heads < 1:
        raise ModelError(f"operands of rank 3 need a positive {attribute}")
    facts.equal(features % heads, 0, because=f"{heads} heads must divide {features} features")
    return x.reshape(batch, length, heads, features // heads).move_axis(2, 1)


def _softmax_type(op: OnnxOperator, query: Tensor) -> DType:
    """A narrow type only allows the softmax to be less exact."""
    asked = op.dtype("softmax_precision", query.dtype)
    if not is_float(asked):
        raise ModelError(f"softmax_precision must be a float type, but is {asked}")
    return asked if asked.itemsize > query.dtype.itemsize else query.dtype


def _masking(op: OnnxOperator, query: Tensor, keys: Dim, past: Dim) -> Masking:
    mask, lengths = op.optional(3), op.optional(6)
    if lengths and op.optional(4):
        raise ModelError("nonpad_kv_seqlen cannot be given together with past_key")
    if mask:
        mask = _with_every_key(mask if mask.dtype == boolean else mask.cast(query.dtype), keys)
    left, right = (op.integer(f"{side}_window_size", -1) for side in ("left", "right"))
    if min(left, right) < -1:
        raise ModelError(f"window sizes start at -1, but are {left} and {right}")
    right = 0 if op.flag("is_causal") else right
    band = Band(left if left >= 0 else None, right if right >= 0 else None)
    return Masking(mask, band, past, lengths)


def _with_every_key(mask: Tensor, keys: Dim) -> Tensor:
    """A mask that is too short hides the remaining keys."""
    if mask.rank == 0:
        return mask
    missing = keys - mask.shape[-1]
    mask.builder.facts.require(missing >= 0, because="a mask cannot be longer than the keys")
    return pad_axis(mask, -1, 0, missing, False if mask.dtype == boolean else -math.inf)
