"""Transposes move towards the outputs until they meet and cancel.

An NCHW network arrives with a transpose on either side of each convolution. The one after a
convolution passes whatever follows, and cancels the one before the next.
"""

from __future__ import annotations

from dataclasses import replace

from ranvier import ops
from ranvier.graph.ir import Node, Value
from ranvier.graph.op import Op
from ranvier.ops.indexing import is_spread_by_rows
from ranvier.ops.tensor import Tensor
from ranvier.rewrites.axes import (
    Permutation,
    inverse,
    keeps_memory_order,
    permuted,
    reshape_groups,
)
from ranvier.rewrites.engine import Rewriter, rewrite
from ranvier.rewrites.matching import at_rank, broadcast_operands, reapplied, trimmed

_MOST_HOISTED_NODES = 8


@rewrite(ops.Transpose)
def merge_transposes(graph: Rewriter, node: Node[ops.Transpose]) -> Tensor | None:
    (x,) = node.inputs
    return _transposed(graph, x, node.op.permutation) if x.produced_by(ops.Transpose) else None


@rewrite(ops.Transpose)
def transpose_to_reshape(graph: Rewriter, node: Node[ops.Transpose]) -> Tensor | None:
    (x,) = node.inputs
    if not keeps_memory_order(x.shape, node.op.permutation):
        return None
    return graph.tensor(x).reshape(*node.output.shape)


def _source(value: Value, order: Permutation) -> tuple[Value, Permutation]:
    """What transposing the value really transposes, and how."""
    inner = value.produced_by(ops.Transpose)
    if inner is None:
        return value, order
    added = len(order) - len(value.shape)
    first = (*range(added), *(axis + added for axis in inner.op.permutation))
    return inner.inputs[0], permuted(first, order)


def _is_free(value: Value, order: Permutation) -> bool:
    """Whether the value can be transposed without moving anything at run time."""
    source, order = _source(value, order)
    return source.is_constant or keeps_memory_order(at_rank(source.shape, len(order)), order)


def _transposed(graph: Rewriter, value: Value, order: Permutation) -> Tensor:
    """The value transposed, after broadcasting has given it enough axes."""
    source, order = _source(value, order)
    x, shape = graph.tensor(source), at_rank(source.shape, len(order))
    if keeps_memory_order(shape, order):
        return x.reshape(*permuted(shape, order))
    return x.reshape(*shape).transpose(*order)


def _fills(value: Value, result: Value) -> bool:
    """Whether broadcasting the value to the result repeats it along no axis."""
    pairs = zip(value.shape, result.shape, strict=False)
    return len(value.shape) == len(result.shape) and all(a != 1 or b == 1 for a, b in pairs)


@rewrite(ops.Elementwise)
def transpose_after_elementwise(graph: Rewriter, node: Node[ops.Elementwise]) -> Tensor | None:
    operands = broadcast_operands(node)
    for lead in operands:
        transpose = lead.produced_by(ops.Transpose)
        if transpose is None or not _fills(lead, node.output):
            continue
        back = inverse(transpose.op.permutation)
        if all(_is_free(value, back) for value in operands):
            sources = [trimmed(_transposed(graph, value, back)) for value in operands]
            return reapplied(node, sources).apply(transpose.op)
    return None


@rewrite(ops.Concat)
def transpose_after_concat(graph: Rewriter, node: Node[ops.Concat]) -> Tensor | None:
    """One part in the old layout, such as a network's input, may be transposed instead."""
    transposes = [t for part in node.inputs if (t := part.produced_by(ops.Transpose))]
    if not transposes:
        return None
    order = transposes[0].op.permutation
    back = inverse(order)
    if sum(not _is_free(part, back) for part in node.inputs) >= min(len(transposes), 2):
        return None
    if any(not _is_free(t.output, back) for t in transposes):
        return None
    first, *others = (_transposed(graph, part, back) for part in node.inputs)
    return first.concat(others, order[node.op.axis]).transpose(*order)


@rewrite(
    ops.Slice, ops.Pad, ops.BroadcastTo, ops.Reduce, ops.ArgReduce, ops.Accumulate, ops.Softmax,
    ops.LogSoftmax, ops.Normalize,
)  # fmt: skip
def transpose_after_axis_operator(graph: Rewriter, node: Node[Op]) -> Tensor | None:
    transpose = node.inputs[0].produced_by(ops.Transpose)
    op = _untransposed(node.op, transpose.op.permutation) if transpose else None
    if transpose is None or op is None:
        return None
    return graph.tensor(graph.add(op, *transpose.inputs, *node.inputs[1:])).apply(transpose.op)


def _untransposed(op: Op, order: Permutation) -> Op | None:
    """The operator that does the same to the axes as they were before the transpose."""
    back = inverse(order)
    match op:
        case ops.Slice(starts=starts, sizes=sizes, steps=steps):
            return ops.Slice(permuted(starts, back), permuted(sizes, back), permuted(steps, back))
        case ops.Pad():
            return replace(op, widths=permuted(op.widths, back))
        case ops.BroadcastTo(shape=shape) if len(shape) == len(order):
            return ops.BroadcastTo(permuted(shape, back))
        case ops.Reduce():
            return replace(op, axes=tuple(sorted(permuted(order, op.axes))))
        case ops.ArgReduce() | ops.Accumulate():
            return replace(op, axis=order[op.axis])
        case ops.Softmax() | ops.LogSoftmax() | ops.Normalize() if order[-1] == len(order) - 1:
            return op
    return None


@rewrite(ops.Gather)
def transpose_after_gather(graph: Rewriter, node: Node[ops.Gather]) -> Tensor | None:
    x, indices = node.inputs
    transpose = x.produced_by(ops.Transpose)
    if transpose is None or node.op.batch_dims or is_spread_by_rows(node):
        return None
    along, rank = transpose.op.permutation[node.op.axis], len(indices.shape)
    order: list[int] = []
    for axis in transpose.op.permutation:
        if axis == along:
            order += range(along, along + rank)
        else:
            order.append(axis if axis < along else axis + rank - 1)
    return graph.tensor(graph.add(ops.Gather(along), *transpose.inputs, indices)).transpose(*order)


@rewrite(ops.Reshape)
def transpose_after_reshape(graph: Rewriter, node: Node[ops.Reshape]) -> Tensor | None:
    """A reshape can come first if it joins only axes that were neighbours before the transpose."""
    transpose = node.inputs[0].produced_by(ops.Transpose)
    if transpose is None:
        return None
    (x,), shape = transpose.inputs, node.op.shape
    groups = reshape_groups(transpose.output.shape, shape)
    if groups is None:
        return None
    solid = [axis for axis, extent in enumerate(x.shape) if extent != 1]
    positions: dict[int, int] = {}
    for group in groups:
        sources = [solid.index(transpose.op.permutation[axis]) for axis in group.old]
        if sources != list(range(sources[0], sources[0] + len(sources))):
            return None
        positions.update(dict.fromkeys(group.new, sources[0]))
    # An extent of 1 goes with the axis after it, or else the one before, as NCHW lays them out.
    for axis in reversed(range(len(shape))):
        positions.setdefault(axis, positions.get(axis + 1, -1) if axis else -1)
    for axis in range(1, len(shape)):
        if positions[axis] < 0:
            positions[axis] = positions[axis - 1]
    back = sorted(range(len(shape)), key=positions.__getitem__)
    return graph.tensor(x).reshape(*permuted(shape, back)).transpose(*inverse(back))


@rewrite(ops.Transpose)
def merge_transposes_across_reshape(graph: Rewriter, node: Node[ops.Transpose]) -> Tensor | None:
    """A channel shuffle, or depth to space, between two changes of layout is one transpose."""
    reshape = node.inputs[0].produced_by(ops.Reshape)
    inner = reshape.inputs[0].produced_by(ops.Transpose) if reshape else None
    if reshape is None or inner is None:
        return None
    groups = reshape_groups(inner.output.shape, reshape.op.shape)
    if groups is None or any(len(group.new) > 1 for group in groups):
        return None
    members = {group.new[0]: group.old for group in groups}
    ones = [axis for axis, extent in enumerate(inner.output.shape) if extent == 1]
    order = (*ones, *(old for axis in node.op.permutation for old in members.get(axis, ())))
    return _transposed(graph, inner.output, order).reshape(*node.output.shape)


@rewrite(ops.Transpose)
def transpose_before_elementwise(graph: Rewriter, node: Node[ops.Transpose]) -> Tensor | None:
    """Where one operand kept a transpose from passing, the opposite one comes up to meet it."""
    order = node.op.permutation
    chain: dict[Value, Node[Op]] = {}
    leaves, pending = [], list(node.inputs)
    while pending:
        value = pending.pop()
        producer = graph.private(value, ops.Elementwise)
        if producer and len(chain) < _MOST_HOISTED_NODES and _fills(value, node.inputs[0]):
            chain[value] = producer
            pending += broadcast_operands(producer)
        else:
            leaves.append(value)
    cancelled = [v for v in leaves if v.produced_by(ops.Transpose) and _is_free(v, order)]
    costly = {value for value in leaves if not _is_free(value, order)}
    if not chain or len(costly) > 1 or not any(_fills(v, node.inputs[0]) for v in cancelled):
        return None
    moved = {value: _transposed(graph, value, order) for value in leaves}
    for value, step in reversed(chain.items()):
        moved[value] = reapplied(step, [trimmed(moved[v]) for v in broadcast_operands(step)])
    return moved[node.inputs[0]]


@rewrite(ops.Transpose)
def transpose_before_concat(graph: Rewriter, node: Node[ops.Transpose]) -> Tensor | None:
    """Single channels are the same in either layout, so they can be joined in the wanted one."""
    concat, order = graph.private(node.inputs[0], ops.Concat), node.op.permutation
    if concat is None or not all(_is_free(part, order) for part in concat.inputs):
        return None
    first, *others = (_transposed(graph, part, order) for part in concat.inputs)
    return first.concat(others, order.index(concat.op.axis))
