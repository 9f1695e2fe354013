"""Convolutions and matrix products as `Gemm`, with their weights packed in panels."""

from __future__ import annotations

import numpy as np

from ranvier import ops
from ranvier.backends.llvm.codegen.target import Dot, Target
from ranvier.backends.llvm.families.winograd import transform_weights
from ranvier.backends.llvm.lowering.folding import folded
from ranvier.backends.llvm.lowering.layers import Layer
from ranvier.backends.llvm.lowering.tiles import choose_tile
from ranvier.backends.llvm.machine_ops import Gemm, Rebias, Winograd
from ranvier.graph import dims
from ranvier.graph.dims import Dim, Expr
from ranvier.graph.types import Array, f16, f32, i8, integer_range, is_float
from ranvier.ops.linear import NO_PADDING
from ranvier.ops.tensor import Tensor
from ranvier.schedule.views import Windows

# With no more rows than this, time goes on fetching weights, so they are stored narrow.
_FEW_ROWS = 4
_WEIGHT_BYTES_PER_TILE = 64 << 10


def lower_product(target: Target, layer: Layer, x: Tensor, weights: Tensor) -> Tensor:
    op, dot, result = layer.nodes[0].op, layer.dot, layer.nodes[-1].output
    assert dot is not None and isinstance(op, ops.Conv2d | ops.MatMul)
    if layer.winograd:
        return _lower_winograd(target, layer, dot, x, weights)
    if isinstance(op, ops.Conv2d):
        if layer.fold > 1 and weights.constant is not None:
            op, wider = folded(op, weights.constant, layer.fold)
            weights = weights.like(wider)
        image = x.shape[:3]
        x, weights, depth_axes = _convolution_operands(op, x, weights)
        rows = dims.product(x.shape[:3])
        line = rows if x.shape[:3] == image else x.shape[2]
    else:
        is_shared = dims.product(weights.shape[:-2]) == 1
        line = rows = dims.product(result.shape[:-1]) if is_shared else result.shape[-2]
        weights, depth_axes = weights.unsqueeze(-3), 1
        weights = weights.unsqueeze(-4) if weights.rank > 3 else weights
    *_, runs, run, columns = weights.shape
    steps = runs * dims.ceil_divide(run, dot.group)
    height, vectors = choose_tile(
        target, dot, rows, line, columns, steps, paired=bool(layer.rescale)
    )
    order = _column_order(target, layer, columns, vectors)
    is_few = rows.name is not None if isinstance(rows, Expr) else rows <= _FEW_ROWS
    weights = _stored_weights(target, weights, dot, op.weight_zero_point, narrow=is_few)
    operands = [_packed(weights, dot, vectors * target.lanes(dot.sums), order)]
    if layer.parameters is not None and order is not None:
        parameters = _in_order(np.tile(layer.parameters, layer.fold), order)
        operands.append(x.like(parameters.swapaxes(0, 1), parameters.dtype))
    sums = x.apply(Gemm(dot, columns, depth_axes, height, vectors, layer.rescale), *operands)
    if layer.fold > 1:
        sums = sums.reshape(*sums.shape[:2], sums.shape[2] * layer.fold, result.shape[3])
        sums = sums.slice(2, 0, result.shape[2])
    return sums.cast(result.dtype).reshape(*result.shape)


def _lower_winograd(target: Target, layer: Layer, dot: Dot, x: Tensor, weights: Tensor) -> Tensor:
    conv, lanes = layer.nodes[0], target.lanes(dot.sums)
    assert weights.constant is not None and isinstance(conv.op, ops.Conv2d)
    assert layer.parameters is not None
    points = transform_weights(weights.constant - float(conv.op.weight_zero_point), dot.weights)
    (_, depth, channels), (_, height, width, _) = points.shape, conv.output.shape
    # To the pairing of columns, all of them are one panel.
    order = _column_order(target, layer, channels, -(-channels // lanes))
    assert order is not None
    points, parameters = (_in_order(part, order.ravel()) for part in (points, layer.parameters))
    patches = dims.ceil_divide(height, 2) * dims.ceil_divide(width, 2)
    steps = -(-depth // dot.group)
    rows, vectors = choose_tile(target, dot, patches, patches, order.size, steps, paired=False)
    # Each block reads all the weights, so heavier weights want more patches to a block.
    block = rows * min(max(points.nbytes // _WEIGHT_BYTES_PER_TILE, 2), 8)
    packed = _packed(x.like(points[:, None], dot.weights), dot, vectors * lanes, None)
    product = Gemm(dot, order.size, 1, rows, vectors)
    op = Winograd(product, block, (height, width, channels), layer.rescale)
    return x.apply(op, packed, x.like(parameters, parameters.dtype))


def _in_order(columns: Array, order: Array) -> Array:
    """The last axis, padded with zeros and then picked from."""
    widths = [(0, 0)] * (columns.ndim - 1) + [(0, order.size - columns.shape[-1])]
    return np.asarray(np.pad(columns, widths)[..., order])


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


def _column_order(target: Target, layer: Layer, columns: Dim, vectors: int) -> Array | None:
    """The column in each place of each panel, such that rescaled pairs come out in order."""
    if layer.parameters is None or layer.dot is None or isinstance(columns, Expr):
        return None
    lanes = target.lanes(layer.dot.sums)
    width = vectors * lanes
    order = np.arange(columns + -columns % width).reshape(-1, width)
    if layer.rescale:
        for first in range(0, (vectors - 1) * lanes, 2 * lanes):
            pairs = order[:, first : first + 2 * lanes]
            is_pair = pairs[:, lanes] < columns
            pairs[is_pair] = pairs[is_pair][:, target.pair_order(lanes)]
    return order


def _stored_weights(
    target: Target, weights: Tensor, dot: Dot, zero_point: int, *, narrow: bool
) -> Tensor:
    data = weights.constant
    if is_float(dot.weights):
        if narrow and data is not None and data.dtype == f32 and target.converts_halves:
            with np.errstate(over="ignore"):
                # The first few settle it for nearly all weights that were never halves.
                if all(np.array_equal(part.astype(f16), part) for part in (data[..., :1], data)):
                    return weights.like(data, f16)
        return weights
    if narrow and data is not None and data.size:
        low, high = integer_range(i8)
        if low <= int(data.min()) - zero_point and int(data.max()) - zero_point <= high:
            return weights.apply(Rebias(i8, -zero_point))
    return weights.apply(Rebias(dot.weights, -zero_point))


def _packed(weights: Tensor, dot: Dot, width: int, order: Array | None) -> Tensor:
    """(..., runs, run, columns) as (..., panels, runs, steps, width * group)."""
    *leading, runs, run, columns = weights.shape
    steps, panels = dims.ceil_divide(run, dot.group), dims.ceil_divide(columns, width)
    untouched: list[tuple[Dim, Dim]] = [(0, 0)] * (len(leading) + 1)
    weights = weights.pad([*untouched, (0, steps * dot.group - run), (0, panels * width - columns)])
    if order is not None and (order.ravel() != np.arange(order.size)).any():
        weights = weights.gather(order.ravel(), -1)
    n = len(leading)
    split = weights.reshape(*leading, runs, steps, dot.group, panels, width)
    ordered = split.transpose(*range(n), n + 3, n, n + 1, n + 4, n + 2)
    return ordered.reshape(*leading, panels, runs, steps, width * dot.group)
