"""Matrix products take the form that kernels pack for: a constant matrix on the right."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ranvier import ops
from ranvier.graph.ir import Node
from ranvier.graph.types import f32, f64, i32, is_integer
from ranvier.ops.tensor import Tensor
from ranvier.rewrites.engine import Rewriter, rewrite
from ranvier.rewrites.layers import may_copy


@rewrite(ops.MatMul)
def drop_batch_of_weights(graph: Rewriter, node: Node[ops.MatMul]) -> Tensor | None:
    """Weights with leading extents of 1 are one matrix."""
    x, weights = map(graph.tensor, node.inputs)
    if not weights.is_constant or set(weights.shape[:-2]) != {1}:
        return None
    return x.apply(node.op, weights.reshape(*weights.shape[-2:])).reshape(*node.output.shape)


@rewrite(ops.MatMul)
def move_weights_right(graph: Rewriter, node: Node[ops.MatMul]) -> Tensor | None:
    """w @ x.T is (x @ w.T).T, which has no more transposes."""
    weights, x = map(graph.tensor, node.inputs)
    if not weights.is_constant or weights.rank != 2 or not x.value.produced_by(ops.Transpose):
        return None
    swapped = replace(
        node.op,
        input_zero_point=node.op.weight_zero_point,
        weight_zero_point=node.op.input_zero_point,
    )
    return x.move_axis(-1, -2).apply(swapped, weights.transpose(1, 0)).move_axis(-1, -2)


@rewrite(ops.MatMul)
def one_hot_product_to_gather(graph: Rewriter, node: Node[ops.MatMul]) -> Tensor | None:
    """one_hot(i) @ w is row i of w, or zeros where there is no such row."""
    cast = node.inputs[0].produced_by(ops.Cast)
    compare = cast.inputs[0].produced_by(ops.Compare) if cast else None
    table = node.inputs[1].constant if compare else None
    if compare is None or compare.op.relation != "==" or table is None or table.ndim != 2:
        return None
    if replace(node.op, may_flush=False) != ops.MatMul() or not may_copy(graph, node.inputs[1]):
        return None
    # Zero times an infinite weight would not be zero.
    if table.dtype not in (f32, f64) or not np.isfinite(table).all():
        return None
    rows = len(table)
    for index, classes in (compare.inputs, compare.inputs[::-1]):
        lines_up = index.shape == (*node.output.shape[:-1], 1) and classes.shape[-1:] == (rows,)
        if not lines_up or classes.constant is None or not is_integer(index.dtype):
            continue
        if np.array_equal(classes.constant.ravel(), np.arange(rows)):
            # A row of zeros at either end takes every index that is out of range.
            position = graph.tensor(index).squeeze(-1).clamp(-1, rows).cast(i32) + 1
            return position.like(np.pad(table, ((1, 1), (0, 0))), table.dtype).gather(position, 0)
    return None
