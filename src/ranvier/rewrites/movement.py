"""Chains of slices, pads and concatenations become shorter."""

from __future__ import annotations

import numpy as np

from ranvier import ops
from ranvier.graph.dims import Dim
from ranvier.graph.ir import Node, Value
from ranvier.ops.tensor import Tensor
from ranvier.rewrites.engine import Rewriter, rewrite
from ranvier.rewrites.matching import surely_at_least

# Searching or copying longer lists of parts, once for each node, would take quadratic time.
_MOST_PARTS = 64


@rewrite(ops.BroadcastTo)
def merge_broadcasts(graph: Rewriter, node: Node[ops.BroadcastTo]) -> Value | None:
    inner = node.inputs[0].produced_by(ops.BroadcastTo)
    return graph.add(node.op, *inner.inputs) if inner else None


@rewrite(ops.BroadcastTo)
def broadcast_to_reshape(graph: Rewriter, node: Node[ops.BroadcastTo]) -> Tensor | None:
    """A broadcast that repeats nothing only adds axes."""
    (x,), shape = node.inputs, node.op.shape
    only_adds = shape == (1,) * (len(shape) - len(x.shape)) + x.shape
    return graph.tensor(x).reshape(*shape) if only_adds else None


@rewrite(ops.Slice)
def merge_slices(graph: Rewriter, node: Node[ops.Slice]) -> Value | None:
    inner = node.inputs[0].produced_by(ops.Slice)
    if inner is None:
        return None
    first, second = inner.op, node.op
    axes = range(len(first.steps))
    starts = tuple(first.starts[a] + second.starts[a] * first.steps[a] for a in axes)
    steps = tuple(first.steps[a] * second.steps[a] for a in axes)
    return graph.add(ops.Slice(starts, second.sizes, steps), *inner.inputs)


@rewrite(ops.Pad)
def merge_pads(graph: Rewriter, node: Node[ops.Pad]) -> Value | None:
    x, fill = node.inputs
    inner = graph.private(x, ops.Pad)
    if inner is None or inner.op.mode != node.op.mode:
        return None
    if node.op.mode == "constant" and inner.inputs[1] is not fill:
        return None
    pairs = list(zip(inner.op.widths, node.op.widths, strict=True))
    # A second reflection of an axis would reflect the first one's padding.
    if node.op.mode not in ("constant", "edge") and any((0, 0) not in pair for pair in pairs):
        return None
    widths = tuple((a[0] + b[0], a[1] + b[1]) for a, b in pairs)
    return graph.add(ops.Pad(widths, node.op.mode), inner.inputs[0], fill)


def _lies_within(op: ops.Slice, axis: int, start: Dim, size: Dim) -> bool:
    first = op.starts[axis]
    last = first + (op.sizes[axis] - 1) * op.steps[axis]
    low, high = (first, last) if op.steps[axis] > 0 else (last, first)
    return surely_at_least(low, start) and surely_at_least(start + size - 1, high)


@rewrite(ops.Slice)
def slice_inside_padding(graph: Rewriter, node: Node[ops.Slice]) -> Value | None:
    """A slice that reads none of the padding does not need it."""
    pad = node.inputs[0].produced_by(ops.Pad)
    if pad is None:
        return None
    x, offsets = pad.inputs[0], [before for before, _ in pad.op.widths]
    if not all(_lies_within(node.op, a, offsets[a], x.shape[a]) for a in range(len(offsets))):
        return None
    starts = tuple(start - offset for start, offset in zip(node.op.starts, offsets, strict=True))
    return graph.add(ops.Slice(starts, node.op.sizes, node.op.steps), x)


@rewrite(ops.Slice)
def slice_of_concat(graph: Rewriter, node: Node[ops.Slice]) -> Value | None:
    """A slice reads the one part in which it lies, or a concatenation of fewer parts."""
    concat = node.inputs[0].produced_by(ops.Concat)
    if concat is None or len(concat.inputs) > _MOST_PARTS:
        return None
    axis, parts = concat.op.axis, list(concat.inputs)
    start: Dim = 0
    size = concat.output.shape[axis]
    while len(parts) > 1:
        first, last = parts[0].shape[axis], parts[-1].shape[axis]
        if _lies_within(node.op, axis, start + first, size - first):
            start, size, parts = start + first, size - first, parts[1:]
        elif _lies_within(node.op, axis, start, size - last):
            size, parts = size - last, parts[:-1]
        else:
            break
    is_shared = graph.users(concat.output) > 1
    if len(parts) == len(concat.inputs) or (len(parts) > 1 and is_shared):
        return None
    starts = tuple(s - start if a == axis else s for a, s in enumerate(node.op.starts))
    return graph.add(ops.Slice(starts, node.op.sizes, node.op.steps), graph.add(concat.op, *parts))


@rewrite(ops.Concat)
def merge_concats(graph: Rewriter, node: Node[ops.Concat]) -> Value | None:
    parts: list[Value] = []
    for part in node.inputs:
        inner = graph.private(part, ops.Concat)
        parts += inner.inputs if inner and inner.op == node.op else (part,)
    return graph.add(node.op, *parts) if len(node.inputs) < len(parts) <= _MOST_PARTS else None


@rewrite(ops.Concat)
def rejoin_slices(graph: Rewriter, node: Node[ops.Concat]) -> Value | None:
    """Consecutive slices of one tensor are one slice."""
    first, axis = node.inputs[0].produced_by(ops.Slice), node.op.axis
    if first is None:
        return None
    starts, steps = list(first.op.starts), first.op.steps
    for part in node.inputs:
        piece = part.produced_by(ops.Slice)
        if piece is None or piece.inputs != first.inputs:
            return None
        if piece.op != ops.Slice(tuple(starts), part.shape, steps):
            return None
        starts[axis] += part.shape[axis] * steps[axis]
    return graph.add(ops.Slice(first.op.starts, node.output.shape, steps), *first.inputs)


@rewrite(ops.Concat)
def concat_to_update(graph: Rewriter, node: Node[ops.Concat]) -> Value | None:
    """`x[:i], item, x[i + 1:]` is an update of `x`, whose size does not depend on `i`."""
    if len(node.inputs) != 3:
        return None
    (before, item, after), axis = node.inputs, node.op.axis
    head, tail = before.produced_by(ops.Slice), after.produced_by(ops.Slice)
    if head is None or tail is None or head.inputs != tail.inputs or before.type.is_static:
        return None
    (x,), steps = head.inputs, (1,) * len(item.shape)

    def at(start: Dim) -> tuple[Dim, ...]:
        return tuple(start if a == axis else 0 for a in range(len(steps)))

    start = before.shape[axis]
    is_head = head.op == ops.Slice(at(0), before.shape, steps)
    is_tail = tail.op == ops.Slice(at(start + item.shape[axis]), after.shape, steps)
    if not is_head or not is_tail or x.shape != node.output.shape:
        return None
    return graph.add(ops.UpdateSlice(at(start)), x, item)


@rewrite(ops.Gather)
def gather_to_slice(graph: Rewriter, node: Node[ops.Gather]) -> Tensor | None:
    """Evenly spaced constant indices need neither a table nor a check."""
    x, indices = node.inputs
    if indices.constant is None or not indices.constant.size or node.op.batch_dims:
        return None
    positions, axis = indices.constant.ravel(), node.op.axis
    if positions.min() < 0 or not surely_at_least(x.shape[axis], int(positions.max()) + 1):
        return None
    steps = np.diff(positions.astype(np.int64))
    step = int(steps[0]) if steps.size else 1
    if step == 0 or (steps != step).any():
        return None
    taken = graph.tensor(x).slice(axis, int(positions[0]), positions.size, step)
    return taken.reshape(*node.output.shape)
