"""Attention over spans of keys, as a decoder's cache needs: no key outside a span is read.

A workgroup takes one head of one query, and keeps a running softmax over blocks of keys. Each
thread scores one key of a block, and then sums its own columns of the block's values.
"""

from __future__ import annotations

import math

from ranvier import ops
from ranvier.backends.wgsl.builder import BOOL, FLOAT, Kernel, Shader, Val
from ranvier.backends.wgsl.memory import QUAD, Memory, Point, is_multiple, unravel
from ranvier.backends.wgsl.operands import GraphSlots
from ranvier.graph import dims
from ranvier.graph.ir import Node
from ranvier.graph.op import Op
from ranvier.schedule.expression import Access, Expression

_BLOCK = 64
_MOST_WIDTH = 1024


def takes(node: Node[ops.Attention]) -> bool:
    """Without spans, two tiled products do better."""
    has_spans = node.op.outside is None and not {"first", "end"}.isdisjoint(node.op.extras)
    width = node.output.shape[3]
    return has_spans and isinstance(width, int) and width <= _MOST_WIDTH


def attention(slots: GraphSlots, node: Node[Op], epilogue: Expression) -> Kernel:
    op = node.op
    assert isinstance(op, ops.Attention)
    given, (batch, queries, heads, width) = op.named(node.inputs), node.output.shape
    shared, keys, depth = given.key.shape[1:]
    shader = Shader("attention", _BLOCK, batch * queries * heads)
    memory, thread, call = slots.memory(shader), shader.thread, shader.call
    out = unravel(shader.group, {0: batch, 1: queries, 2: heads})
    row = {0: out[0], 1: out[2], 2: out[1]}
    cached = {0: out[0], 1: out[2] // dims.floor_divide(heads, shared)}
    extras = {
        name: slots.read(x, (batch, heads, queries, keys)) for name, x in given.extras.items()
    }

    def bound(name: str, default: dims.Dim) -> Val:
        value = memory.load(extras[name], row) if name in extras else shader.constant(default)
        return value.builtin("clamp", 0, keys)

    first, end, nothing = bound("first", 0), bound("end", keys), shader.constant(-math.inf, FLOAT)
    peak = shader.variable(memory.load(extras["sink"], row) if "sink" in extras else nothing)
    total = shader.variable(call("softmax_weight", peak, peak))
    columns = [thread + start for start in range(0, dims.typical(width), _BLOCK)]
    sums = [shader.variable(total.like(0)) for _ in columns]
    scores, weights = shader.shared(FLOAT, _BLOCK), shader.shared(FLOAT, _BLOCK)
    operands = slots.read(given.query), slots.read(given.key)
    with shader.loop(keys, start=first, end=end, step=_BLOCK) as block:
        count, key = (end - block).builtin("min", _BLOCK), (block + thread).builtin("min", end - 1)
        product = _dot(memory, operands, (row, cached | {2: key}), depth)
        score = _score(memory, op, extras, row | {3: key}, product)
        scores.at(thread).set(score)
        shader.barrier()
        before = peak.get()
        with shader.loop(_BLOCK, end=count) as other:
            peak.set(call("float_max", peak, scores.at(other)))
        weights.at(thread).set(call("softmax_weight", score, peak))
        shader.barrier()
        fading = call("softmax_weight", before, peak)
        for running in (total, *sums):
            running.set(running * fading)
        with shader.loop(_BLOCK, end=count) as other:
            weight = weights.at(other).get()
            total.set(total + weight)
            for column, running in zip(columns, sums, strict=True):
                place = cached | {2: block + other, 3: column.builtin("min", width - 1)}
                running.set(running + weight * memory.load(slots.read(given.value), place))
        shader.barrier()

    is_empty = call("rank_of", peak).equals(call("rank_of", nothing))
    is_finite = call("size_bits", peak) < call("size_bits", nothing)
    zeroes = {"none": shader.constant(0, BOOL), "empty": is_empty, "undefined": ~is_finite}
    is_zero = zeroes[op.zeroes] | shader.constant(keys).equals(0)
    for column, running in zip(columns, sums, strict=True):
        result = (running / total).where(is_finite, math.nan).where(~is_zero, 0)
        with shader.when(column < width):
            memory.evaluate(epilogue, out | {3: column}, None, [result])
    return shader.finish()


def _dot(
    memory: Memory, operands: tuple[Access, Access], rows: tuple[Point, Point], depth: dims.Dim
) -> Val:
    axis = 3 if is_multiple(depth, QUAD) else None
    total = memory.shader.variable(memory.shader.constant(0, FLOAT))
    with memory.shader.loop(depth, step=1 if axis is None else QUAD) as position:
        pairs = zip(operands, rows, strict=True)
        lanes = (memory.load_lanes(access, row | {3: position}, axis) for access, row in pairs)
        for a, b in zip(*lanes, strict=True):
            total.set(a.builtin("fma", b, total))
    return total


def _score(
    memory: Memory, op: ops.Attention, extras: dict[str, Access], at: Point, product: Val
) -> Val:
    score = product * op.scale
    if op.cap > 0:
        score = memory.shader.call("float_tanh", score / op.cap) * op.cap
    if "mask" in extras:
        score = score.where(memory.load(extras["mask"], at), op.fill)
    if "bias" in extras:
        return memory.shader.call("exact_add", score, memory.load(extras["bias"], at))
    return score
