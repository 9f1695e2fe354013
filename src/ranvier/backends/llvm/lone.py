"""The kernels of nodes that nothing is fused with. Their operands and results are dense."""

from __future__ import annotations

from typing import NamedTuple

from ranvier import ops
from ranvier.backends.llvm.block_ops import StageRows
from ranvier.backends.llvm.families import ranking, regions, rows, sequential, suppression
from ranvier.backends.llvm.families.blocks import Staging
from ranvier.backends.llvm.families.forest import ForestWalk
from ranvier.backends.llvm.family import Family
from ranvier.graph import dims
from ranvier.graph.dims import Shape
from ranvier.graph.ir import Node
from ranvier.graph.op import Op
from ranvier.ops.indexing import INDEX_OUT_OF_RANGE

# A walk down a tree takes about as long as the usual work on this many elements.
_STEPS_PER_TREE = 3


class Lone(NamedTuple):
    kernel: Family
    # The elements that it works on, which say how long it takes.
    shape: Shape
    # What is wrong with the data if it raises the fault flag.
    fault: str = ""


def lone_kernel(node: Node[Op]) -> Lone:
    x, *others = node.inputs
    shape, outer, last = x.shape, dims.product(x.shape[:-1]), x.shape[-1]
    match node.op:
        case ops.Softmax():
            return Lone(rows.Softmax(outer, last, x.dtype), shape)
        case ops.LogSoftmax():
            return Lone(rows.LogSoftmax(outer, last, x.dtype), shape)
        case StageRows():
            return Lone(Staging(node.op, x.dtype, outer, last), shape)
        case ops.TopK(k):
            return Lone(ranking.TopK(x.dtype, outer, last, k), shape)
        case sequential.TruePositions():
            return Lone(sequential.Compact(last), shape)
        case ops.Accumulate(combine, axis):
            before, after = dims.product(shape[:axis]), dims.product(shape[axis + 1 :])
            return Lone(sequential.Accumulate(combine, x.dtype, before, shape[axis], after), shape)
        case ops.Scatter(combine):
            indices, row = others[0], dims.product(shape[1:])
            scatter = sequential.Scatter(
                combine, x.dtype, indices.dtype, shape[0], indices.shape[0], row
            )
            return Lone(scatter, shape, INDEX_OUT_OF_RANGE)
        case ops.Suppress(limit):
            scores = others[0].shape
            return Lone(suppression.Suppress(scores[0], scores[1], limit), scores)
        case ops.SoftSuppress(decay, limit):
            return Lone(suppression.SoftSuppress(decay, shape[0], shape[1], limit), shape)
        case ops.Forest():
            (trees,), votes = others[1].shape, others[2]
            walk = ForestWalk(node.op, x.dtype, votes.dtype, outer, last, trees, votes.shape[1])
            return Lone(walk, (outer, trees, _STEPS_PER_TREE))
        case ops.RegionOp():
            fault = "a box is inside out, lies outside the image, or has a wrong batch index"
            return Lone(
                regions.Regions(node.op, shape, others[0].shape[0]), node.output.shape, fault
            )
    raise AssertionError(node)
