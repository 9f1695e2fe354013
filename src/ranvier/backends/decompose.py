"""Rules that express, in terms of others, the operators that no back end has a kernel for."""

from __future__ import annotations

import math

import numpy as np

from ranvier import ops
from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.graph.ir import Node, Value
from ranvier.graph.op import Op
from ranvier.graph.types import DType, f32, is_float
from ranvier.ops.tensor import Tensor
from ranvier.rewrites.engine import Rewriter, rewrite
from ranvier.rewrites.matching import uniform

# A transform up to this length is one matrix product.
_SHORT_TRANSFORM = 32
_LARGEST_PRIME_TRANSFORM = 2048
# The factors of a transform are constants as long as it is.
_LONGEST_TRANSFORM = 1 << 20
USE_FLOAT32 = "convert the model to float32"
FIX_SHAPES = "compile with fixed input shapes"

# What is needed, what was found, and a remedy.
Gap = tuple[str, str, str]


def _is_narrow(dtype: DType) -> bool:
    return is_float(dtype) and dtype.itemsize < f32.itemsize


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
    if not _is_narrow(node.inputs[0].dtype):
        return None
    first, *others = (graph.tensor(value).cast(f32) for value in node.inputs)
    results = first.apply_many(node.op, *others)
    return tuple(new.cast(old.dtype).value for new, old in zip(results, node.outputs, strict=True))


@rewrite(ops.Attention)
def attend_in_float32(graph: Rewriter, node: Node[ops.Attention]) -> Tensor | None:
    if not _is_narrow(dtype := node.output.dtype):
        return None
    first, *others = (
        x.cast(f32) if x.dtype == dtype else x for x in map(graph.tensor, node.inputs)
    )
    return first.apply(node.op, *others).cast(dtype)


@rewrite(ops.Scatter)
def scatter_narrow_floats_as_float32(graph: Rewriter, node: Node[ops.Scatter]) -> Tensor | None:
    x, indices, updates = map(graph.tensor, node.inputs)
    if not _is_narrow(x.dtype) or node.op.combine == "replace":
        return None
    return x.cast(f32).apply(node.op, indices, updates.cast(f32)).cast(x.dtype)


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
    padded = [(axis, *pair) for axis, pair in enumerate(node.op.widths) if pair != (0, 0)]
    # Every border is cut from the operand, so each part is written once, straight into its place.
    result = x
    for done, (axis, before, after) in enumerate(reversed(padded)):
        ends = [_border(x, axis, *end, mode) for end in ((-before, before), (x.shape[axis], after))]
        for inner, lead, _ in padded[len(padded) - done :]:
            ends = [_border(end, inner, -lead, result.shape[inner], mode) for end in ends]
        result = ends[0].concat([result, ends[1]], axis)
    return result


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
    signal, other = (part.reshape(dims.product(batch), 1, length) for part in (real, imaginary))
    spectrum = _transform(signal if _is_zero(imaginary.value) else signal.concat([other], 1))
    return tuple(spectrum.slice(1, part, 1).reshape(*real.shape).value for part in (0, 1))


def _is_zero(value: Value) -> bool:
    spread = value.produced_by(ops.BroadcastTo)
    return bool(uniform(spread.inputs[0] if spread else value) == 0)


def _radix(length: int) -> int:
    """The length of the transforms that the first split leaves; a prime cannot be split."""
    divisors = (n for n in range(math.isqrt(length), 1, -1) if length % n == 0)
    return length if length <= _SHORT_TRANSFORM else length // next(divisors, 1)


def _transform(x: Tensor) -> Tensor:
    """The transform of (rows, real and imaginary, length), in the same form.

    A real signal may lack its imaginary part.
    """
    rows, parts, length = x.shape
    assert isinstance(parts, int) and isinstance(length, int)
    first = _radix(length)
    if first == length:
        turn = np.exp(-2j * np.pi * np.outer(range(length), range(length)) / length)
        matrix = np.block([[turn.real, turn.imag], [-turn.imag, turn.real]])
        spectrum = x.reshape(rows, parts * length).apply(ops.MatMul(), matrix[: parts * length])
        return spectrum.reshape(rows, 2, length)
    second = length // first
    columns = x.reshape(rows, parts, first, second).transpose(0, 3, 1, 2)
    y = _transform(columns.reshape(rows * second, parts, first)).reshape(rows, second, 2, first)
    twiddle = np.exp(-2j * np.pi * np.outer(range(second), range(first)) / length)[:, None]
    y = y * twiddle.real + y.flip(2) * (twiddle.imag * np.array([[-1], [1]]))
    y = _transform(y.transpose(0, 3, 2, 1).reshape(rows * first, 2, second))
    return y.reshape(rows, first, 2, second).transpose(0, 2, 3, 1).reshape(rows, 2, length)


def transform_gap(length: Dim) -> Gap | None:
    if not isinstance(length, int):
        return "a transform of fixed length", str(length), FIX_SHAPES
    if length > _LONGEST_TRANSFORM:
        return f"a length of at most {_LONGEST_TRANSFORM:,}", str(length), "split the signal"
    if _has_large_factor(length):
        needs = f"a length with no prime factor over {_LARGEST_PRIME_TRANSFORM}"
        return needs, str(length), "pad the signal"
    return None


def _has_large_factor(length: int) -> bool:
    for factor in range(2, _LARGEST_PRIME_TRANSFORM + 1):
        while length % factor == 0:
            length //= factor
    return length > 1
