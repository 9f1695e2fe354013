"""ONNX Runtime's GroupQueryAttention: a decoder's rotation, cache and attention in one operator."""

from __future__ import annotations

from typing import NamedTuple

from ranvier import ops
from ranvier.formats.onnx.operator import Item, OnnxOperator, lowers
from ranvier.formats.onnx.operators.slicing import pieces
from ranvier.formats.recipes.attention import (
    Band,
    join_heads,
    readable,
    rotate,
    split_heads,
    with_scale,
    write_cache,
)
from ranvier.formats.recipes.elementary import widened
from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.graph.errors import ModelError
from ranvier.graph.types import i64
from ranvier.ops.attending import attend, spell_out
from ranvier.ops.attention import Operands
from ranvier.ops.tensor import Tensor

_QUERY, _KEY, _VALUE, _PAST_KEY, _PAST_VALUE, _LAST_KEYS, _TOTAL, _COS, _SIN = range(9)
_POSITIONS, _BIAS, _SINK = range(9, 12)
_QUERY_GAIN, _KEY_GAIN, _VALID_QUERIES = range(14, 17)


class _Step(NamedTuple):
    """How many tokens each item has before and after this one, as (batch, 1), and the most."""

    before: Tensor
    after: Tensor
    total: Dim


class _Cache(NamedTuple):
    """What the queries read, from each item's position `origin` on, and what is kept of it."""

    read: list[Tensor]
    kept: list[Tensor]
    origin: Tensor | None = None


@lowers("com.microsoft.GroupQueryAttention", ranks=[3, 3, 3, 4, 4])
def group_query_attention(op: OnnxOperator) -> list[Item]:
    for attribute in ("k_quant_type", "v_quant_type"):
        op.choice(attribute, "NONE")
    op.no_effect("kv_cache_bit_width")
    step, window = _step(op), op.integer("local_window_size", -1)
    query, key, value = _heads(op, step)
    cache = _cache(op, step, window, key, value)
    wide, scale = with_scale(widened(query).move_axis(2, 1), op.real("scale", 0))
    key, value = (readable(part, wide.dtype) for part in cache.read)

    (batch, length), heads = query.shape[:2], query.shape[2]
    origin = cache.origin or step.before.like(0)
    positions = (step.before - origin + query.iota(length, i64)).reshape(batch, 1, length, 1)
    band = Band(window - 1 if window >= 0 else None, 0 if op.flag("causal", True) else None)
    spans = band.spans(positions, (step.after - origin).reshape(batch, 1, 1, 1))
    sink = wide.like(0) if op.flag("smooth_softmax") else None
    if op.has(_SINK):
        sink = op[_SINK].cast(wide.dtype).reshape(1, heads, 1, 1)
    given = Operands(wide, key, value, *spans, bias=_bias(op, step, cache), sink=sink)
    core = ops.Attention(scale, cap=op.real("softcap", 0), zeroes="empty")
    context = join_heads(attend(core, given).cast(query.dtype))

    shown, stage = None, op.integer("qk_output", 0)
    if op.wants(3):
        if stage not in (1, 2) or cache.origin:
            raise ModelError("the scores need a qk_output of 1 or 2, and a cache of full length")
        stages = spell_out(core, given)
        shown = (stages.masked if stage == 1 else stages.weights).cast(query.dtype)
    return [context, *cache.kept, shown]


def _step(op: OnnxOperator) -> _Step:
    batch, length, _ = op[_QUERY].shape
    (total,) = op.builder.read_sizes(op[_TOTAL].reshape(1).value, 0)
    after = op[_LAST_KEYS].cast(i64).reshape(batch, 1) + 1
    # A first prompt may be padded on the right.
    added = after.binary("min", length)
    if op.has(_VALID_QUERIES):
        added = op[_VALID_QUERIES].cast(i64).reshape(batch, 1)
    return _Step(after - added, after, total)


def _heads(op: OnnxOperator, step: _Step) -> list[Tensor]:
    """The queries, keys and values as (batch, length, heads, width), normalized and rotated."""
    heads, shared = op.integer("num_heads"), op.integer("kv_num_heads")
    op.require(min(heads, shared) >= 1, because="there must be a head")
    if op.has(_KEY) or op.has(_VALUE):
        query = split_heads(op[_QUERY], heads)
        key, value = split_heads(op[_KEY], shared), split_heads(op[_VALUE], shared)
    else:
        packed = split_heads(op[_QUERY], heads + 2 * shared)
        query, key, value = pieces(packed, 2, [heads, shared, shared])
    query, key = _normalized(op, query, _QUERY_GAIN, "q"), _normalized(op, key, _KEY_GAIN, "k")
    if not op.flag("do_rotary"):
        op.no_effect(_COS, _SIN, _POSITIONS, "rotary_interleaved")
        return [query, key, value]
    positions = _positions(op, step)
    cos, sin = (op[table].gather(positions, 0).unsqueeze(2) for table in (_COS, _SIN))
    cos.type.expect_rank(4)
    interleaved = op.flag("rotary_interleaved")
    return [*(rotate(x, cos, sin, interleaved=interleaved) for x in (query, key)), value]


def _normalized(op: OnnxOperator, x: Tensor, gain: int, letter: str) -> Tensor:
    epsilon = op.real(f"{letter}_norm_epsilon", op.real("qk_norm_epsilon", 1e-6))
    return op.lower_as("RMSNormalization", x, op[gain], epsilon=epsilon) if op.has(gain) else x


def _positions(op: OnnxOperator, step: _Step) -> Tensor:
    batch, length, _ = op[_QUERY].shape
    counted = step.before.iota(length, i64)
    if not op.has(_POSITIONS):
        return step.before + counted
    given = op[_POSITIONS].cast(i64)
    given.type.expect_rank(2)
    given = given.slice(1, 0, dims.minimum(given.shape[1], length))
    # A first prompt counts on from the first position that is given.
    is_first = given.like(step.total).compare("==", length)
    first = given.slice(0, 0, 1).slice(1, 0, 1)
    return (first + counted).where(is_first, given).broadcast_to(batch, length)


def _cache(op: OnnxOperator, step: _Step, window: int, key: Tensor, value: Tensor) -> _Cache:
    if op.has(_PAST_KEY) != op.has(_PAST_VALUE):
        raise ModelError("past_key and past_value must be given together")
    new = key, value
    pasts = [x.slice(1, 0, 0).move_axis(2, 1) for x in new]
    if op.has(_PAST_KEY):
        pasts = [op[_PAST_KEY], op[_PAST_VALUE]]
    capacity = pasts[0].shape[2]
    if op.flag("sliding_window_cache") and (step.total <= capacity) is not True:
        return _slid(op, step, window, pasts, [*new])
    capacity = dims.maximum(capacity, step.total)
    kept = [write_cache(p, x, step.before, capacity) for p, x in zip(pasts, new, strict=True)]
    return _Cache([x.slice(2, 0, step.total) for x in kept], kept)


def _slid(
    op: OnnxOperator, step: _Step, window: int, pasts: list[Tensor], new: list[Tensor]
) -> _Cache:
    """A cache that keeps its size. When full, it drops all that lies before the window at once."""
    capacity, length = pasts[0].shape[2], new[0].shape[1]
    op.require(window >= 1, because="a sliding cache needs a local_window_size")
    fits = dims.minimum(window, step.total) <= capacity
    op.require(fits, because=f"a sliding cache must have room for its window of {window}")
    stride = dims.maximum(capacity - window + 1, 1)

    def dropped(tokens: Tensor) -> Tensor:
        return ((tokens - capacity).clamp(low=0) + (stride - 1)) / stride * stride

    origin, room = dropped(step.before), capacity + length
    pairs = zip(pasts, new, strict=True)
    read = [write_cache(past, x, step.before - origin, room) for past, x in pairs]
    rows = (dropped(step.after) - origin + origin.iota(capacity, i64)).binary("min", room - 1)
    return _Cache(read, [x.gather(rows, 2, batch_dims=1) for x in read], origin)


def _bias(op: OnnxOperator, step: _Step, cache: _Cache) -> Tensor | None:
    """Its columns are positions in the whole sequence."""
    if not op.has(_BIAS):
        return None
    bias, (batch, _, keys, _) = widened(op[_BIAS]), cache.read[0].shape
    columns = bias.type.expect_rank(4)[3]
    op.require(columns >= step.total, because="a bias needs a column for each key")
    if cache.origin is None:
        return bias.slice(3, 0, keys)
    places = (cache.origin + bias.iota(keys, i64)).binary("min", columns - 1)
    return bias.broadcast_to(batch, *bias.shape[1:]).gather(places, 3, batch_dims=1)
