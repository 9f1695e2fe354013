"""Convolutions and matrix products as `Gemm`, with their weights packed in panels."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import reduce
from operator import add

from ranvier import ops
from ranvier.backends.llvm.lowering.arithmetics import Arithmetic, Floats
from ranvier.backends.llvm.lowering.layers import ProductLayer, in_order
from ranvier.backends.llvm.lowering.normed import NormedFloats
from ranvier.backends.llvm.lowering.tiles import Size, choose_tile
from ranvier.backends.llvm.machine_ops import Gemm
from ranvier.graph import dims
from ranvier.graph.dims import Dim, Expr
from ranvier.ops.linear import NO_PADDING
from ranvier.ops.tensor import Tensor
from ranvier.schedule.views import Windows

# With no more rows than this, time goes on fetching weights, so they are stored narrow.
_FEW_ROWS = 4
# Where rows are counted as the step runs, a few are padded to a whole tile.
_MOST_OPEN_ROWS = 8
# A product about this deep keeps its rows and two panels in the second-level cache.
_PIECE_DEPTH = 768
_DEPTH_GRANULE = 32
_MOST_PIECES = 8


@dataclass(frozen=True)
class MatrixProduct(ProductLayer):
    @classmethod
    def offer(cls, arithmetic: Arithmetic) -> MatrixProduct | None:
        return cls(arithmetic) if isinstance(arithmetic.nodes[0].op, ops.MatMul) else None

    def lower(self, x: Tensor, *weights: Tensor) -> Tensor:
        (matrices,), result = weights, self.nodes[-1].output
        is_shared = dims.product(matrices.shape[:-2]) == 1
        rows = dims.product(result.shape[:-1]) if is_shared else result.shape[-2]
        runs = matrices.unsqueeze(-3)
        runs = runs.unsqueeze(-4) if runs.rank > 3 else runs
        sums = multiply(self.arithmetic, x, runs, 1, rows=rows, line=rows)
        return sums.cast(result.dtype).reshape(*result.shape)


@dataclass(frozen=True)
class Convolution(ProductLayer):
    @classmethod
    def offer(cls, arithmetic: Arithmetic) -> Convolution | None:
        return cls(arithmetic) if isinstance(arithmetic.nodes[0].op, ops.Conv2d) else None

    def lower(self, x: Tensor, *weights: Tensor) -> Tensor:
        op, result = self.nodes[0].op, self.nodes[-1].output
        assert isinstance(op, ops.Conv2d)
        return convolve(self.arithmetic, op, x, *weights).cast(result.dtype).reshape(*result.shape)


def convolve(
    arithmetic: Arithmetic, op: ops.Conv2d, image: Tensor, weights: Tensor, *, fillers: bool = False
) -> Tensor:
    """The image has its border already."""
    windows, runs, depth_axes = _convolution_operands(op, image, weights)
    rows = dims.product(windows.shape[:3])
    line = rows if windows.shape[:3] == image.shape[:3] else windows.shape[2]
    return multiply(arithmetic, windows, runs, depth_axes, rows=rows, line=line, fillers=fillers)


def multiply(
    arithmetic: Arithmetic,
    x: Tensor,
    weights: Tensor,
    depth_axes: int,
    *,
    rows: Dim,
    line: Dim,
    fillers: bool = False,
) -> Tensor:
    """Weights are (..., runs, run, columns). Rows are evenly spaced in runs of `line`."""
    *earlier, last = _pieces_of_depth(arithmetic, weights, rows)
    if not earlier:
        return _product(arithmetic, x, weights, depth_axes, rows, line, fillers)

    def part(way: Arithmetic, piece: tuple[Dim, Dim]) -> Tensor:
        operands = x.slice(-1, *piece), weights.slice(-2, *piece)
        return _product(way, *operands, depth_axes, rows, line, fillers)

    # Each sum joins the kernel of its later operand, and the bias comes last.
    unbiased = replace(arithmetic, parameters=None)
    return reduce(add, (part(unbiased, piece) for piece in earlier)) + part(arithmetic, last)


def _pieces_of_depth(arithmetic: Arithmetic, weights: Tensor, rows: Dim) -> list[tuple[Dim, Dim]]:
    """(first, count) of each. A deep panel and the rows that pass it would not stay in cache."""
    *_, runs, run, _ = weights.shape
    is_rounded = isinstance(arithmetic, NormedFloats)
    is_plain = (
        isinstance(arithmetic, Floats) and not is_rounded and weights.is_constant and runs == 1
    )
    fits = rows * run * weights.dtype.itemsize <= arithmetic.target.tuning.cache_bytes
    if not is_plain or not isinstance(run, int) or run < 2 * _PIECE_DEPTH or fits is True:
        return [(0, run)]
    pieces = min(run // _PIECE_DEPTH, _MOST_PIECES)
    step = -(-run // (pieces * _DEPTH_GRANULE)) * _DEPTH_GRANULE
    return [(first, min(step, run - first)) for first in range(0, run, step)]


def _product(
    arithmetic: Arithmetic,
    x: Tensor,
    weights: Tensor,
    depth_axes: int,
    rows: Dim,
    line: Dim,
    fillers: bool,
) -> Tensor:
    # A few rows wait for their weights, and would gain nothing.
    arithmetic = arithmetic if (rows <= _FEW_ROWS) is True else arithmetic.crossed(weights)
    target, dot, rescale = arithmetic.target, arithmetic.dot, arithmetic.rescale
    *_, runs, run, columns = weights.shape
    if isinstance(arithmetic, NormedFloats):
        normed, words = arithmetic.product(
            weights.reshape(1, runs * run, columns), rows, depth_axes
        )
        return x.apply(normed, words, *_parameters(arithmetic, x, normed))
    steps = runs * dims.ceil_divide(run, dot.group)
    is_open = depth_axes == 1 and isinstance(rows, Expr)
    size = Size(rows, line, columns, steps, most_rows=_MOST_OPEN_ROWS if is_open else None)
    height, vectors = choose_tile(target, dot, size, paired=bool(rescale))
    width = vectors * target.lanes(dot.sums)
    is_few = rows.name is not None if isinstance(rows, Expr) else rows <= _FEW_ROWS
    weights = arithmetic.stored_narrow(weights) if is_few else arithmetic.stored(weights)
    product = Gemm(
        *(dot, columns, depth_axes, height, vectors, rescale, fillers),
        cache_bytes=target.tuning.cache_bytes,
        is_lifted=arithmetic.is_lifted,
    )
    if arithmetic.parameters is not None:
        assert isinstance(columns, int)
        weights = in_order(weights, arithmetic.column_order(columns, vectors))
    return x.apply(product, dot.packed(weights, width), *_parameters(arithmetic, x, product))


def _parameters(arithmetic: Arithmetic, x: Tensor, product: Gemm) -> list[Tensor]:
    """The product's third operand, if it has one."""
    if arithmetic.parameters is None:
        return []
    assert isinstance(product.columns, int)
    order = arithmetic.column_order(product.columns, product.vectors)
    parameters = in_order(x.like(arithmetic.parameters, arithmetic.parameters.dtype), order)
    return [parameters.reshape(parameters.shape[0], *order.shape).transpose(1, 0, 2)]


def _convolution_operands(op: ops.Conv2d, x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, int]:
    """The image's windows, weights as (..., runs, run, columns), and the number of depth axes."""
    outputs, height, width, depth = weights.shape
    assert isinstance(height, int) and isinstance(width, int)
    x = x.apply(Windows((height, width), op.window._replace(padding=NO_PADDING)))
    pixels = x.shape[:3]
    if op.groups > 1:
        x = x.reshape(*x.shape[:5], op.groups, depth).move_axis(5, 3)
        weights = weights.reshape(op.groups, outputs // op.groups, height * width, depth)
        return x, weights.move_axis(1, 3), 3
    if op.window.dilation[1] > 1:
        return x, weights.reshape(outputs, height * width, depth).move_axis(0, 2), 3
    # The pixels of a window's row lie side by side, so together they are one run.
    x = x.reshape(*pixels, height, width * depth)
    return x, weights.reshape(outputs, height, width * depth).move_axis(0, 2), 2
