"""Cuts weights that are too large for one binding into pieces, each with a node of its own."""

from __future__ import annotations

from ranvier import ops
from ranvier.graph import dims
from ranvier.graph.ir import Node
from ranvier.graph.op import Op
from ranvier.graph.types import i64
from ranvier.ops.indexing import INDEX_OUT_OF_RANGE
from ranvier.ops.tensor import Tensor
from ranvier.rewrites.engine import Rewriter, Rule, rewrite

# A piece has a multiple of this many columns, so that its results are aligned.
_UNIT = 4


def piece_length(node: Node[Op], binding_bytes: int) -> int:
    """How many columns or rows of the node's weights fit in a binding. Zero if it cannot split."""
    if (axis := _split_axis(node)) is None:
        return 0
    weights = [node.inputs[0]] if isinstance(node.op, ops.Gather) else node.inputs[1:]
    if not all(value.is_constant for value in weights):
        return 0
    extent = max(dims.typical(weights[0].shape[axis]), 1)
    # Packing fills a column's last quad.
    each = max(dims.typical(value.type.nbytes) for value in weights) // extent + 12
    return binding_bytes // each // _UNIT * _UNIT


def rules(binding_bytes: int) -> tuple[Rule, ...]:
    def spans(node: Node[Op], weights: Tensor) -> list[tuple[int, int, int]]:
        """The axis, start and length of each piece."""
        axis, length = _split_axis(node), piece_length(node, binding_bytes)
        if axis is None or not length:
            return []
        extent = dims.typical(weights.shape[axis])
        return [(axis, start, min(length, extent - start)) for start in range(0, extent, length)]

    @rewrite(ops.MatMul, ops.Conv2d, ops.BlockMatMul)
    def split_columns(graph: Rewriter, node: Node[Op]) -> Tensor | None:
        x, *weights = map(graph.tensor, node.inputs)
        if len(pieces := spans(node, weights[0])) < 2:
            return None
        first, *rest = (x.apply(node.op, *(w.slice(*span) for w in weights)) for span in pieces)
        return first.concat(rest, -1)

    @rewrite(ops.Gather)
    def split_table(graph: Rewriter, node: Node[Op]) -> Tensor | None:
        table, indices = map(graph.tensor, node.inputs)
        if len(pieces := spans(node, table)) < 2:
            return None
        rows, result = indices.cast(i64), None
        is_inside = rows.compare(">=", 0) & rows.compare("<", table.shape[0])
        is_inside.apply_many(ops.Check(INDEX_OUT_OF_RANGE))
        spread = rows.reshape(*rows.shape, *[1] * (table.rank - 1))
        for axis, start, length in pieces:
            found = table.slice(axis, start, length).gather((rows - start).clamp(0, length - 1), 0)
            result = found if result is None else found.where(spread.compare(">=", start), result)
        return result

    return split_columns, split_table


def _split_axis(node: Node[Op]) -> int | None:
    match node.op:
        case ops.MatMul():
            return -1
        case ops.Conv2d(groups=1) | ops.BlockMatMul() | ops.Gather(axis=0):
            return 0
    return None
