"""Products with weights that are quantized in blocks."""

from __future__ import annotations

import numpy as np

from ranvier import ops
from ranvier.graph.builder import Builder
from ranvier.graph.ir import Node, Value
from ranvier.graph.types import f32
from ranvier.ops.tensor import Tensor
from ranvier.rewrites.engine import rewrite


@rewrite(ops.BlockMatMul)
def expand_blocks(graph: Builder, node: Node[ops.BlockMatMul]) -> Value:
    x, codes, scales, *zeros = (Tensor(graph, value) for value in node.inputs)
    (columns, blocks), op = scales.shape, node.op
    fields = (codes.unsqueeze(3) >> np.arange(0, 8, op.bits)) & (1 << op.bits) - 1
    centres = zeros[0].cast(f32).unsqueeze(2) if zeros else op.midpoint
    weights = (fields.reshape(columns, blocks, op.block).cast(f32) - centres) * scales.unsqueeze(2)
    weights = weights.reshape(columns, -1).slice(1, 0, x.shape[-1]).transpose(1, 0)
    if op.narrows:
        depth = x.shape[-1]
        whole = x.pad([*[(0, 0)] * (x.rank - 1), (0, blocks * op.block - depth)])
        runs = whole.reshape(*x.shape[:-1], blocks, op.block)
        peaks = runs.unary("abs").reduce("max", [-1]).clamp(low=2.0**-119)
        runs = (runs * (127 / peaks)).unary("round_even") * (peaks / 127)
        x = runs.reshape(*whole.shape).slice(-1, 0, depth)
    return x.unsqueeze(0).apply(ops.MatMul(), weights).squeeze(0).value
