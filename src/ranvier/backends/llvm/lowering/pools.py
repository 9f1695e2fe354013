"""Chooses the pools that run in two passes, as `families.pools` has it. The others are stencils."""

from __future__ import annotations

from ranvier import ops
from ranvier.backends.llvm.codegen.narrow_floats import is_narrow
from ranvier.backends.llvm.families.pools import TwoPassPool
from ranvier.graph import dims
from ranvier.graph.ir import Graph, Node, Value
from ranvier.ops.linear import NO_PADDING
from ranvier.ops.tensor import Tensor
from ranvier.rewrites import transposes
from ranvier.rewrites.axes import Permutation, inverse, keeps_memory_order, permuted
from ranvier.rewrites.engine import Rewriter, apply_rules, rewrite, rules_of

_CHANNELS_FIRST = 0, 3, 1, 2
_SLICES_OF_A_VOLUME = 3, 0, 1, 2
# The taps along each side are unrolled.
_LONGEST_SIDE = 16
_LONGEST_PLANAR_STEP = 4
_SHORTEST_VECTOR = 4
_LEAST_GAIN = 1.5


def separate_pools(graph: Graph) -> Graph:
    if not any(isinstance(node.op, ops.Pool2d) for node in graph.walk()):
        return graph
    return apply_rules(graph, (pool_in_two_passes, pool_blocks_by_reducing, *rules_of(transposes)))


@rewrite(ops.Pool2d)
def pool_in_two_passes(graph: Rewriter, node: Node[ops.Pool2d]) -> Tensor | None:
    op, x = node.op, graph.tensor(node.inputs[0])
    (rows, columns), step, (_, _, width, _) = op.size, op.window.stride[1], node.output.shape
    batch, height, _, channels = x.shape
    if not isinstance(channels, int) or node.output.type.size == 0 or x.type.size == 0:
        return None
    if max(op.size) > _LONGEST_SIDE or is_narrow(x.dtype):
        return None
    two_passes = TwoPassPool(op)
    order = _CHANNELS_FIRST if channels == 1 else _order_of_planes(graph, x.value)
    if order and step <= _LONGEST_PLANAR_STEP and dims.typical(width) >= _SHORTEST_VECTOR:
        planes = x.transpose(*order).reshape(batch * channels, height, x.shape[2], 1)
        pooled = planes.apply(two_passes).reshape(*permuted(node.output.shape, order))
        return pooled.transpose(*inverse(order))
    # A kernel that computes the image can write it between borders, but nothing else can.
    spares_a_copy = op.window.padding != NO_PADDING and x.value.producer is None
    is_less_work = rows * columns > _LEAST_GAIN * (rows * step + columns + 2)
    pays = channels >= _SHORTEST_VECTOR and (spares_a_copy or is_less_work)
    return x.apply(two_passes) if pays else None


@rewrite(ops.Pool2d)
def pool_blocks_by_reducing(graph: Rewriter, node: Node[ops.Pool2d]) -> Tensor | None:
    """Wide windows that lie side by side in planes need no change of layout."""
    op, x = node.op, graph.tensor(node.inputs[0])
    order = _order_of_planes(graph, x.value)
    if not order or op.window != ops.Window(op.size) or op.size[1] <= _LONGEST_PLANAR_STEP:
        return None
    (height, width), (*outer, rows, columns) = op.size, permuted(node.output.shape, order)
    planes = x.transpose(*order).slice(2, 0, rows * height).slice(3, 0, columns * width)
    lines = planes.reshape(*outer, rows, height, columns * width).reduce(op.combine, [3])
    pooled = lines.reshape(*outer, rows, columns, width).reduce(op.combine, [4], keep=False)
    return pooled.transpose(*inverse(order))


def _order_of_planes(graph: Rewriter, image: Value) -> Permutation | None:
    """The image's axes as they are in memory, if its rows and columns come last there."""
    transpose = graph.private(image, ops.Transpose)
    for order in (_CHANNELS_FIRST, _SLICES_OF_A_VOLUME) if transpose else ():
        assert transpose is not None
        if keeps_memory_order(transpose.inputs[0].shape, permuted(transpose.op.permutation, order)):
            return order
    return None
