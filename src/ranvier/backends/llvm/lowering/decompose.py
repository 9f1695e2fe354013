"""Rules that express the operators without a kernel family in terms of those with one."""

from __future__ import annotations

import numpy as np

from ranvier import ops
from ranvier.backends.llvm.families.attention.kernel import takes
from ranvier.backends.llvm.families.sequential import TruePositions
from ranvier.backends.llvm.machine_ops import ShrinkingRequantize
from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.graph.ir import Node, Value
from ranvier.graph.types import boolean, f32, i32
from ranvier.ops.attending import spell_out
from ranvier.ops.linear import NO_PADDING
from ranvier.ops.tensor import Tensor
from ranvier.rewrites.engine import Rewriter, rewrite
from ranvier.schedule.views import Windows

_REPEATS = 2, 3, 4
# Such a filter is better folded: see `lowering.folding`.
_FEW_CHANNELS, _WIDE_WINDOW = 8, 5


@rewrite(ops.Attention)
def fit_attention_to_its_kernel(graph: Rewriter, node: Node[ops.Attention]) -> Tensor | None:
    operands = [graph.tensor(value) for value in node.inputs]
    return None if takes(node) else spell_out(node.op, node.op.named(operands)).context


@rewrite(ops.Requantize)
def mark_shrinking(graph: Rewriter, node: Node[ops.Requantize]) -> Value | None:
    """Most requantizations scale down by a constant, which takes half the instructions."""
    op, (x, multiplier, shift) = node.op, node.inputs
    if type(op) is not ops.Requantize or op.rounding is ops.Rounding.REAL or x.dtype != i32:
        return None
    if multiplier.constant is None or shift.constant is None:
        return None
    shrinks = (shift.constant >= 32) & (shift.constant <= 62)
    if (multiplier.constant < 0).any() or not shrinks.all():
        return None
    return graph.add(ShrinkingRequantize(**vars(op)), *node.inputs)


@rewrite(ops.TopK)
def find_only_the_best(graph: Rewriter, node: Node[ops.TopK]) -> tuple[Value, Value] | None:
    x = graph.tensor(node.inputs[0])
    if node.op.k != 1 or x.dtype == boolean:
        return None
    last = x.rank - 1
    position = x.apply(ops.ArgReduce("max", last))
    return x.gather(position, last, last).value, position.value


@rewrite(ops.NonZero)
def list_true_positions(graph: Rewriter, node: Node[ops.NonZero]) -> Tensor:
    count, found = graph.tensor(node.inputs[0]).apply_many(TruePositions())
    count.apply_many(ops.ReadSizes((node.op.count,)))
    return found.slice(0, 0, node.op.count)


@rewrite(ops.Gather)
def repeat_by_broadcast(graph: Rewriter, node: Node[ops.Gather]) -> Tensor | None:
    """Repeating each element of the last axis takes a shuffle, not a load for each."""
    x = graph.tensor(node.inputs[0])
    times = _repeats(node) if node.op.axis == x.rank - 1 else None
    return _repeated(x, times) if times else None


def _repeats(gather: Node[ops.Gather]) -> int | None:
    """How many times it gives each element, if it does no more than that."""
    x, indices = gather.inputs
    if gather.op.batch_dims or len(indices.shape) != 1:
        return None
    times = next((n for n in _REPEATS if indices.shape[0] == n * x.shape[gather.op.axis]), None)
    return times if times and _counts_by(indices, times) else None


def _counts_by(indices: Value, times: int) -> bool:
    """Whether they are 0, 1, 2 and so on, each this many times."""
    if indices.constant is not None:
        return np.array_equal(indices.constant, np.arange(indices.constant.size) // times)
    quotient = indices.produced_by(ops.Binary)
    if quotient is None or quotient.op.function != "div":
        return False
    numbers, divisor = quotient.inputs
    return bool(numbers.produced_by(ops.Iota)) and divisor.shape == () and divisor.constant == times


@rewrite(ops.Gather)
def gather_before_repeat(graph: Rewriter, node: Node[ops.Gather]) -> Tensor | None:
    """A repeat is a copy, into which a gather along another axis can go."""
    x, indices = node.inputs
    reshape = graph.private(x, ops.Reshape)
    spread = graph.private(reshape.inputs[0], ops.BroadcastTo) if reshape else None
    if not spread or node.op.axis == len(x.shape) - 1 or len(spread.op.shape) != len(x.shape) + 1:
        return None
    *kept, times = spread.op.shape
    if spread.inputs[0].shape != (*kept, 1) or tuple(kept[:-1]) != x.shape[:-1]:
        return None
    once = graph.tensor(spread.inputs[0]).squeeze(-1)
    if again := _repeats(node):
        axis = node.op.axis + 1
        apart = once.unsqueeze(axis).unsqueeze(-1)
        spread_shape = *once.shape[:axis], again, *once.shape[axis:], times
        return apart.broadcast_to(*spread_shape).reshape(*node.output.shape)
    return _repeated(once.apply(node.op, graph.tensor(indices)), times)


def _repeated(x: Tensor, times: Dim) -> Tensor:
    spread = x.unsqueeze(-1).broadcast_to(*x.shape, times)
    return spread.reshape(*x.shape[:-1], x.shape[-1] * times)


@rewrite(ops.MatMul)
def sum_lone_column(graph: Rewriter, node: Node[ops.MatMul]) -> Tensor | None:
    """It would be packed into a panel of idle lanes."""
    a, b = map(graph.tensor, node.inputs)
    if b.shape[-1] != 1 or a.dtype != f32:
        return None
    return (a * b.reshape(*b.shape[:-2], 1, b.shape[-2])).reduce("add", [-1])


@rewrite(ops.Conv2d)
def sum_lone_filter(graph: Rewriter, node: Node[ops.Conv2d]) -> Tensor | None:
    """With one output channel, vectors are better laid along the window."""
    x, weights = map(graph.tensor, node.inputs)
    (outputs, height, width, depth), window = weights.shape, node.op.window
    if outputs != 1 or x.dtype != f32 or not isinstance(height, int) or not isinstance(width, int):
        return None
    if dims.typical(depth) < _FEW_CHANNELS and width > _WIDE_WINDOW:
        return None
    padded = x.pad([(0, 0), *window.padding, (0, 0)])
    seen = padded.apply(Windows((height, width), window._replace(padding=NO_PADDING)))
    return (seen * weights).reduce("add", [3, 4, 5]).reshape(*node.output.shape)


@rewrite(ops.MatMul)
def sum_for_lone_row(graph: Rewriter, node: Node[ops.MatMul]) -> Tensor | None:
    """A matrix that arrives at run time would be packed for the sake of one pass over it."""
    a, b = map(graph.tensor, node.inputs)
    is_read_once = b.type.size == node.output.type.size * b.shape[-2]
    if a.shape[-2] != 1 or not is_read_once or b.is_constant or a.dtype != f32:
        return None
    return (a.reshape(*a.shape[:-2], a.shape[-1], 1) * b).reduce("add", [-2])
