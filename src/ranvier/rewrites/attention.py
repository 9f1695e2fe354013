"""Attention's scale joins the weights of a projection, wherever the exporter put it.

What is left is a product with the mask as its epilogue, a softmax, and a second product, all of
which read the heads in place.
"""

from __future__ import annotations

from ranvier import ops
from ranvier.graph.ir import Node, Value
from ranvier.graph.op import Op
from ranvier.graph.types import f32
from ranvier.ops.tensor import Tensor
from ranvier.rewrites.engine import Rewriter, rewrite
from ranvier.rewrites.layers import private_layer
from ranvier.rewrites.matching import with_number

# A projection reaches the scores through a reshape and a transpose or two.
_LONGEST_PATH = 6
# Moving a scale that is further from 1 than this might make something overflow.
_LARGEST_SCALE = 2.0**16

# Nodes, last to first, each with the position of the operand that leads to the projection.
Path = list[tuple[Node[Op], int]]


def _scaling(node: Node[ops.Binary] | None) -> tuple[Value, float] | None:
    """`x` and `s`, if the node is `x * s` or a division to that effect."""
    if node is None or node.output.dtype != f32 or node.op.function not in ("mul", "div"):
        return None
    found = with_number(node.output, node.op.function)
    if found is None or not 1 / _LARGEST_SCALE <= abs(found[1]) <= _LARGEST_SCALE:
        return None
    return found[0], found[1] if node.op.function == "mul" else 1 / found[1]


def _is_projection(graph: Rewriter, value: Value) -> bool:
    layer = private_layer(graph, value)
    if layer is None or [node.op for node in layer.epilogue] not in ([], [ops.Binary("add")]):
        return False
    weights = layer.product.inputs[1]
    return weights.is_constant and weights.dtype == f32 and graph.users(weights) == 1


def _path_to_projection(graph: Rewriter, value: Value, reach: int) -> Path | None:
    """Only through nodes that are linear in the operand, and that nothing else reads."""
    if _is_projection(graph, value):
        return []
    node = value.producer
    if node is None or not reach or graph.users(value) != 1:
        return None
    if isinstance(node.op, ops.Reshape | ops.Transpose | ops.MatMul):
        for position, operand in enumerate(node.inputs):
            if (rest := _path_to_projection(graph, operand, reach - 1)) is not None:
                return [(node, position), *rest]
    return None


@rewrite(ops.Binary, only=("mul", "div"))
def move_scale_into_projection(graph: Rewriter, node: Node[ops.Binary]) -> Value | None:
    """(heads(q) @ heads(k)) * s becomes heads(q * s) @ heads(k), and q's weights take the scale."""
    x, scale = _scaling(node) or (None, 1.0)
    path = x and _path_to_projection(graph, x, _LONGEST_PATH)
    if not path:
        return None
    first, position = path[-1]
    with graph.at(first.origin):
        value = (graph.tensor(first.inputs[position]) * scale).value
    for step, position in reversed(path):
        with graph.at(step.origin):
            value = graph.add(step.op, *step.inputs[:position], value, *step.inputs[position + 1 :])
    return value


@rewrite(ops.MatMul)
def move_scales_to_scores(graph: Rewriter, node: Node[ops.MatMul]) -> Tensor | None:
    """(q * a) @ (k * b) becomes (q @ k) * ab, so that q and k need no pass of their own."""
    if any(value.is_constant for value in node.inputs):
        return None
    found = [_unscaled(graph, value, _LONGEST_PATH) for value in node.inputs]
    if not any(found):
        return None
    (a, left), (b, right) = (s or (v, 1.0) for s, v in zip(found, node.inputs, strict=True))
    return graph.tensor(graph.add(node.op, a, b)) * (left * right)


def _unscaled(graph: Rewriter, value: Value, reach: int) -> tuple[Value, float] | None:
    """The value without a scale that was applied before it was moved, and that scale."""
    move = graph.private(value, Op)
    if move is None or not reach or not isinstance(move.op, ops.Reshape | ops.Transpose):
        scaling = _scaling(graph.private(value, ops.Binary))
        # A projection's own weights will take this one.
        return None if scaling and _is_projection(graph, scaling[0]) else scaling
    found = _unscaled(graph, move.inputs[0], reach - 1)
    if found is None:
        return None
    with graph.at(move.origin):
        return graph.add(move.op, found[0]), found[1]
