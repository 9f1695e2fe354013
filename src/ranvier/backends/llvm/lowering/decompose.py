"""Rules that express the operators without a kernel family in terms of those with one."""

from __future__ import annotations

import math

import numpy as np

from ranvier import ops
from ranvier.backends.llvm.codegen.narrow_floats import is_narrow
from ranvier.backends.llvm.families.attention.kernel import takes
from ranvier.backends.llvm.families.sequential import TruePositions
from ranvier.backends.llvm.machine_ops import ShrinkingRequantize
from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.graph.ir import Node, Value
from ranvier.graph.op import Op
from ranvier.graph.types import f32, i32
from ranvier.ops.attending import spell_out
from ranvier.ops.tensor import Tensor
from ranvier.rewrites.engine import Rewriter, rewrite

# A transform up to this length is one matrix product.
_SHORT_TRANSFORM = 32
_REPEATS = 2, 3, 4


@rewrite(
    ops.Product,
    ops.Pool2d,
    ops.Reduce,
    ops.ArgReduce,
    ops.Accumulate,
    ops.TopK,
    ops.Softmax,
    ops.LogSoftmax,
    ops.Normalize,
)
def compute_narrow_floats_as_float32(graph: Rewriter, node: Node[Op]) -> tuple[Value, ...] | None:
    if not is_narrow(node.inputs[0].dtype):
        return None
    first, *others = (graph.tensor(value).cast(f32) for value in node.inputs)
    results = first.apply_many(node.op, *others)
    return tuple(new.cast(old.dtype).value for new, old in zip(results, node.outputs, strict=True))


@rewrite(ops.Attention)
def fit_attention_to_its_kernel(graph: Rewriter, node: Node[ops.Attention]) -> Tensor | None:
    operands = [graph.tensor(value) for value in node.inputs]
    if is_narrow(dtype := node.output.dtype):
        first, *others = (x.cast(f32) if x.dtype == dtype else x for x in operands)
        return first.apply(node.op, *others).cast(dtype)
    return None if takes(node) else spell_out(node.op, node.op.named(operands)).context


@rewrite(ops.Scatter)
def scatter_narrow_floats_as_float32(graph: Rewriter, node: Node[ops.Scatter]) -> Tensor | None:
    x, indices, updates = map(graph.tensor, node.inputs)
    if not is_narrow(x.dtype) or node.op.combine == "replace":
        return None
    return x.cast(f32).apply(node.op, indices, updates.cast(f32)).cast(x.dtype)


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


@rewrite(ops.DepthwiseConv2d)
def repeat_channels(graph: Rewriter, node: Node[ops.DepthwiseConv2d]) -> Tensor | None:
    """Leave only depthwise convolutions that keep the number of channels."""
    op, (x, weights) = node.op, map(graph.tensor, node.inputs)
    height, width, channels, multiplier = weights.shape
    if channels == 1:
        return x.apply(ops.Conv2d(**vars(op)), weights.transpose(3, 0, 1, 2))
    if multiplier == 1:
        return None
    repeated = x.unsqueeze(-1).broadcast_to(*x.shape, multiplier)
    wide = channels * multiplier
    return repeated.reshape(*x.shape[:3], wide).apply(op, weights.reshape(height, width, wide, 1))


@rewrite(ops.Pad)
def mirror_by_slices(graph: Rewriter, node: Node[ops.Pad]) -> Tensor | None:
    """Borders that copy the inside are slices of it, or gathers if they may go round again."""
    mode, x = node.op.mode, graph.tensor(node.inputs[0])
    if mode == "constant":
        return None
    for axis, (before, after) in enumerate(node.op.widths):
        if (before, after) != (0, 0):
            first = _border(x, axis, -before, before, mode)
            x = first.concat([x, _border(x, axis, x.shape[axis], after, mode)], axis)
    return x


def _border(x: Tensor, axis: int, start: Dim, size: Dim, mode: str) -> Tensor:
    extent, skip = x.shape[axis], int(mode == "reflect")
    if mode in ("reflect", "symmetric") and (size + skip <= extent) is True and size != 0:
        return x.slice(axis, extent - 1 - skip if start == extent else size - 1 + skip, size, -1)
    position = x.iota(size) + start
    if mode == "edge":
        return x.gather(position.binary("max", 0).binary("min", extent - 1), axis)
    period = extent if mode == "wrap" else dims.maximum(2 * (extent - skip), 1)
    position = position.binary("floor_mod", period)
    if mode != "wrap":
        position = position.binary("min", position.like(period + skip - 1) - position)
    return x.gather(position, axis)


@rewrite(ops.NonZero)
def list_true_positions(graph: Rewriter, node: Node[ops.NonZero]) -> Tensor:
    count, found = graph.tensor(node.inputs[0]).apply_many(TruePositions())
    count.apply_many(ops.ReadSizes((node.op.count,)))
    return found.slice(0, 0, node.op.count)


@rewrite(ops.Gather)
def repeat_by_broadcast(graph: Rewriter, node: Node[ops.Gather]) -> Tensor | None:
    """Repeating each element of the last axis takes a shuffle, not a load for each."""
    x, indices = map(graph.tensor, node.inputs)
    if node.op != ops.Gather(x.rank - 1) or indices.rank != 1:
        return None
    times = next((n for n in _REPEATS if indices.shape[0] == n * x.shape[-1]), None)
    return _repeated(x, times) if times and _counts_by(indices.value, times) else None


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
    return _repeated(once.apply(node.op, graph.tensor(indices)), times)


def _repeated(x: Tensor, times: Dim) -> Tensor:
    spread = x.unsqueeze(-1).broadcast_to(*x.shape, times)
    return spread.reshape(*x.shape[:-1], x.shape[-1] * times)


@rewrite(ops.MatMul)
def sum_lone_column(graph: Rewriter, node: Node[ops.MatMul]) -> Tensor | None:
    """A column that arrives at run time would be packed into a panel of idle lanes."""
    a, b = map(graph.tensor, node.inputs)
    if b.shape[-1] != 1 or b.is_constant or a.dtype != f32:
        return None
    return (a * b.reshape(*b.shape[:-2], 1, b.shape[-2])).reduce("add", [-1])


@rewrite(ops.Check)
def check_one_flag(graph: Rewriter, node: Node[ops.Check]) -> tuple[Value, ...] | None:
    holds = graph.tensor(node.inputs[0])
    if holds.type.size == 1:
        return None
    return graph.add_many(node.op, holds.reduce("min", range(holds.rank)).value)


@rewrite(ops.Fourier)
def transform_by_products(graph: Rewriter, node: Node[ops.Fourier]) -> tuple[Value, ...]:
    """Cooley and Tukey's split into short transforms, each of which is a matrix product."""
    real, imaginary = map(graph.tensor, node.inputs)
    *batch, length = real.shape
    assert isinstance(length, int)
    parts = [part.reshape(dims.product(batch), 1, length) for part in (real, imaginary)]
    spectrum = _transform(parts[0].concat(parts[1:], 1))
    return tuple(spectrum.slice(1, part, 1).reshape(*real.shape).value for part in (0, 1))


def _radix(length: int) -> int:
    """The length of the transforms that the first split leaves; a prime cannot be split."""
    divisors = (n for n in range(math.isqrt(length), 1, -1) if length % n == 0)
    return length if length <= _SHORT_TRANSFORM else length // next(divisors, 1)


def _transform(x: Tensor) -> Tensor:
    """The transform of (rows, real and imaginary, length), in the same form."""
    rows, _, length = x.shape
    assert isinstance(length, int)
    first = _radix(length)
    if first == length:
        turn = np.exp(-2j * np.pi * np.outer(range(length), range(length)) / length)
        matrix = np.block([[turn.real, turn.imag], [-turn.imag, turn.real]])
        return x.reshape(rows, 2 * length).apply(ops.MatMul(), matrix).reshape(rows, 2, length)
    second = length // first
    columns = x.reshape(rows, 2, first, second).transpose(0, 3, 1, 2)
    y = _transform(columns.reshape(rows * second, 2, first)).reshape(rows, second, 2, first)
    twiddle = np.exp(-2j * np.pi * np.outer(range(second), range(first)) / length)[:, None]
    y = y * twiddle.real + y.flip(2) * (twiddle.imag * np.array([[-1], [1]]))
    y = _transform(y.transpose(0, 3, 2, 1).reshape(rows * first, 2, second))
    return y.reshape(rows, first, 2, second).transpose(0, 2, 3, 1).reshape(rows, 2, length)
