"""Reshapes merge, and move past elementwise nodes so that those stay with their producer."""

from __future__ import annotations

from ranvier import ops
from ranvier.graph import dims
from ranvier.graph.dims import Dim, Shape
from ranvier.graph.ir import Node, Value
from ranvier.ops.tensor import Tensor
from ranvier.rewrites.axes import reshape_groups
from ranvier.rewrites.engine import Rewriter, rewrite
from ranvier.rewrites.matching import REACH, at_rank, broadcast_operands, reapplied, trimmed

_NO_WIDTH: tuple[Dim, Dim] = (0, 0)


@rewrite(ops.Reshape)
def merge_reshapes(graph: Rewriter, node: Node[ops.Reshape]) -> Tensor | None:
    inner = node.inputs[0].produced_by(ops.Reshape)
    return graph.tensor(inner.inputs[0]).reshape(*node.op.shape) if inner else None


@rewrite(ops.Reshape)
def reshape_before_pad(graph: Rewriter, node: Node[ops.Reshape]) -> Tensor | None:
    """A padded signal that is reshaped into an image is a padded image, for a convolution."""
    pad, shape = graph.private(node.inputs[0], ops.Pad), list(node.op.shape)
    groups = reshape_groups(pad.output.shape, node.op.shape) if pad and len(shape) == 4 else None
    if pad is None or groups is None or pad.op.mode != "constant":
        return None
    (x, fill), widths = pad.inputs, [_NO_WIDTH] * len(shape)
    kept = {group.old[0]: group.new[0] for group in groups if len(group.old + group.new) == 2}
    for axis, width in enumerate(pad.op.widths):
        if width != _NO_WIDTH:
            if kept.get(axis) not in (1, 2):
                return None
            shape[kept[axis]], widths[kept[axis]] = x.shape[axis], width
    return graph.tensor(x).reshape(*shape).pad(widths, graph.tensor(fill))


@rewrite(ops.Elementwise)
def reshape_after_elementwise(graph: Rewriter, node: Node[ops.Elementwise]) -> Tensor | None:
    """f(reshape(x)) becomes reshape(f(x)), which makes f part of the epilogue that computes x."""
    for lead in broadcast_operands(node):
        reshape = lead.produced_by(ops.Reshape)
        if reshape is None or lead.shape != node.output.shape:
            continue
        if operands := _operands_before(graph, node, reshape):
            return reapplied(node, operands).reshape(*lead.shape)
    return None


def _operands_before(
    graph: Rewriter, node: Node[ops.Elementwise], reshape: Node[ops.Reshape]
) -> list[Tensor] | None:
    """The node's operands, lined up with the reshape's operand."""
    (source,), shape = reshape.inputs, reshape.op.shape
    operands = []
    for value in broadcast_operands(node):
        twin = value.produced_by(ops.Reshape)
        if twin and (twin.inputs[0].shape, value.shape) == (source.shape, shape):
            operands.append(graph.tensor(twin.inputs[0]))
        elif value.is_constant or _is_side_input(graph, value, reshape):
            fitted = _broadcast_shape_before(at_rank(value.shape, len(shape)), source.shape, shape)
            if fitted is None:
                return None
            operands.append(trimmed(graph.tensor(value).reshape(*fitted)))
        elif value.shape == shape and _is_residual(graph, value, reshape):
            operands.append(graph.tensor(value).reshape(*source.shape))
        else:
            return None
    return operands


def _broadcast_shape_before(operand: Shape, old: Shape, new: Shape) -> Shape | None:
    """The shape in which an operand lines up with `old` as it did with `new`."""
    if dims.product(operand) == 1:
        return ()
    groups = reshape_groups(old, new)
    if groups is None:
        return None
    fitted: list[Dim] = [1] * len(old)
    for group in groups:
        if all(operand[axis] == new[axis] for axis in group.new):
            for axis in group.old:
                fitted[axis] = old[axis]
        elif any(operand[axis] != 1 for axis in group.new):
            return None
    return tuple(fitted)


def _is_side_input(graph: Rewriter, other: Value, reshape: Node[ops.Reshape]) -> bool:
    """Whether `other` is a mask or a scale. A statistic of the reshaped tensor itself is not."""
    return other.shape != reshape.op.shape and graph.users(reshape.output) == 1


def _is_residual(graph: Rewriter, other: Value, reshape: Node[ops.Reshape]) -> bool:
    """Whether to reshape `other` instead. Only one of the two can be, or they would take turns."""
    is_private = graph.users(reshape.output) == 1
    return is_private and _in_epilogue(graph, reshape.inputs[0]) and not _in_epilogue(graph, other)


def _in_epilogue(graph: Rewriter, value: Value) -> bool:
    """Whether only elementwise nodes lie between a product and the value's one reader."""
    pending = [value] if graph.users(value) == 1 else []
    for _ in range(REACH):
        if not pending:
            break
        candidate = pending.pop()
        if candidate.produced_by(ops.Product):
            return True
        if node := candidate.produced_by(ops.Elementwise):
            pending += (v for v in node.inputs if v.shape == value.shape and v.producer)
    return False
