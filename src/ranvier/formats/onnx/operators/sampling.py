"""Operators that read an image at fractional positions which come from data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ranvier.formats.onnx import sizes
from ranvier.formats.onnx.operator import OnnxOperator, at_least, lowers
from ranvier.formats.onnx.operators.elementwise import widening
from ranvier.formats.onnx.operators.linear import multiply
from ranvier.formats.onnx.operators.resize import cubic_weights
from ranvier.formats.onnx.operators.windows import (
    channels_first,
    channels_last,
    check_kernel,
    declared_slides,
)
from ranvier.formats.recipes.control import scan
from ranvier.formats.recipes.elementary import is_finite, widened
from ranvier.formats.recipes.indexing import positions
from ranvier.graph import dims
from ranvier.graph.builder import Builder
from ranvier.graph.dims import Dim
from ranvier.graph.types import i32
from ranvier.ops.tensor import Tensor

# No tap of a point this far outside the picture lies inside it.
_BEYOND = 3


class _Taps(NamedTuple):
    """For each point, whole positions along one axis and their weights, on a first axis.

    Vectors can then lie along the points.
    """

    places: Tensor
    weights: Tensor


def _taps(points: Tensor, mode: str = "linear", period: Tensor | None = None) -> _Taps:
    """The positions may be off by a multiple of the period."""
    points = points.unsqueeze(0)
    whole = points.unary("round_even" if mode == "nearest" else "floor")
    # Far from the picture, floats are too coarse to tell a position from its neighbours.
    start = whole.binary("floor_mod", period) if period else whole
    if mode == "nearest":
        return _Taps(start, points.like(1).broadcast_to(*points.shape))
    steps = np.arange(2) if mode == "linear" else np.arange(-1, 3)
    steps = steps.reshape(-1, *[1] * (points.rank - 1))
    places, distances = start + steps, (points - whole - steps).unary("abs")
    return _Taps(places, 1 - distances if mode == "linear" else cubic_weights(distances, -0.75))


def _terms(image: Tensor, items: Tensor, taps: Sequence[_Taps]) -> Tensor:
    """The weighted pixels (taps, *points, channels) of a channels-last image, zero outside it.

    `items` says which item of the batch each point reads.
    """
    rows = items.cast(i32).reshape(*[1] * (taps[0].places.rank - items.rank), *items.shape)
    weights = image.like(1).reshape(*[1] * rows.rank)
    for (places, factors), extent in zip(taps, image.shape[1:-1], strict=True):
        inside = places.compare(">=", 0) & places.compare("<", extent)
        rows = (rows * extent).unsqueeze(1) + places.cast(i32).where(inside, 0)
        weights = weights.unsqueeze(1) * factors.where(inside, 0)
        rows, weights = (x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]) for x in (rows, weights))
    pixels = image.reshape(dims.product(image.shape[:-1]), image.shape[-1]).gather(rows, 0)
    weights = weights.unsqueeze(-1)
    return (pixels * weights).where(weights.compare("!=", 0), 0)


@lowers("GridSample", ranks=[at_least(3), at_least(3)])
@widening
def grid_sample(op: OnnxOperator, x: Tensor) -> Tensor:
    grid, aligned = op[1].cast(x.dtype), op.flag("align_corners")
    mode = op.choice("mode", "linear", "nearest", "cubic", "bilinear", "bicubic")
    padding = op.choice("padding_mode", "zeros", "border", "reflection")
    shape = (x.shape[0], *grid.shape[1:-1], x.rank - 2)
    op.builder.facts.same_shape(grid.shape, shape, because="the grid must fit the image")
    taps = []
    for axis, extent in enumerate(x.shape[2:]):
        # The grid lists x before y.
        unit, last = grid.slice(-1, x.rank - 3 - axis, 1).squeeze(-1) + 1, x.like(extent - 1)
        points = unit / 2 * last if aligned else (unit * extent - 1) / 2
        margin, reflects = 0 if aligned else 1, padding == "reflection"
        period = (2 * (last + margin)).binary("max", 1) if reflects else None
        if not reflects:
            points = points.binary("min", last + _BEYOND).clamp(-_BEYOND)
        # ONNX Runtime puts a point that is nowhere on the first edge.
        points = points.where(is_finite(points), -margin / 2)
        places, weights = _taps(points, mode.removeprefix("bi"), period)
        if period:
            phase = places.binary("floor_mod", period)
            places = phase.binary("min", period - margin - phase)
        elif padding == "border":
            places = places.binary("min", last).clamp(0)
        taps.append(_Taps(places, weights))
    terms = _terms(channels_last(x), positions(grid, 0).squeeze(-1), taps)
    return channels_first(terms.reduce("add", [0], keep=False))


@lowers("AffineGrid", ranks=[3, 1])
@widening
def affine_grid(op: OnnxOperator, theta: Tensor) -> Tensor:
    """The standard's function for this loses a batch of one."""
    extents = sizes.read(op[1], 0)[2:]
    batch, count = theta.shape[0], len(extents)
    op.builder.facts.same_shape(
        theta.shape, (batch, count, count + 1), because="the matrices must fit the size"
    )
    spread = (batch, *[1] * count, count)
    *columns, grid = (theta.slice(2, i, 1).reshape(*spread) for i in range(count + 1))
    margin = 0 if op.flag("align_corners") else 1
    # The matrices list x before y.
    for axis, (extent, column) in enumerate(zip(extents, reversed(columns), strict=True)):
        span = theta.like(extent - 1 + margin).clamp(1)
        points = 1 - (theta.iota(extent).flip(0).cast(theta.dtype) * 2 + margin) / span
        grid = grid + points.reshape(extent, *[1] * (count - axis)) * column
    return grid


@lowers("RoiAlign", ranks=[4, 2, 1])
@widening
def align_regions(op: OnnxOperator, x: Tensor) -> Tensor:
    bins = op.integer("output_height", 1), op.integer("output_width", 1)
    transforms = ("half_pixel", "output_half_pixel")[:: 1 if op.opset >= 16 else -1]
    centred = op.choice("coordinate_transformation_mode", *transforms) == "half_pixel"
    takes_max, ratio = op.choice("mode", "avg", "max") == "max", op.integer("sampling_ratio", 0)

    def along(start: Tensor, end: Tensor, count: int, extent: Dim) -> _Taps:
        step = (end - start if centred else (end - start).clamp(1)) / count
        samples = ratio if ratio > 0 else sizes.read_one(step.unary("ceil").clamp(1))
        offsets = (start.iota(samples).cast(x.dtype) + 0.5) * step / samples
        points = start + start.iota(count).cast(x.dtype).unsqueeze(1) * step + offsets
        near = points.compare(">=", -1) & points.compare("<=", extent)
        near = near & (step.compare(">", 0) | (ratio > 0))
        places, weights = _taps(points.binary("min", extent - 1).clamp(0))
        return _Taps(places, weights.where(near, 0))

    def region(builder: Builder, operands: list[Tensor]) -> list[Tensor]:
        box, item, image = operands
        left, top, right, bottom = (box.slice(0, i, 1).reshape() for i in range(4))
        rows = along(top, bottom, bins[0], image.shape[1])
        rows = _Taps(*(each.unsqueeze(-1).unsqueeze(-1) for each in rows))
        columns = along(left, right, bins[1], image.shape[2])
        terms = _terms(image, item, [rows, _Taps(*(c.unsqueeze(1).unsqueeze(1) for c in columns))])
        pooled = terms.reduce("max" if takes_max else "add", [0, 2, 4], keep=False)
        return [pooled if takes_max else pooled / (terms.shape[2] * terms.shape[4])]

    boxes = op[1].cast(x.dtype) * op.real("spatial_scale", 1) - (0.5 if centred else 0)
    (result,) = scan(region, boxes.shape[0], [], [boxes, op[2]], [channels_last(x)])
    return channels_first(result)


@lowers("DeformConv", ranks=[at_least(3), at_least(3), at_least(3)])
@widening
def deformable_convolution(op: OnnxOperator, x: Tensor) -> Tensor:
    weights, count = widened(op[1]), x.rank - 2
    groups, parts = op.integer("group", 1), op.integer("offset_group", 1)
    check_kernel(op, x, weights)
    op.require(parts >= 1, because="there must be at least one group of offsets")
    (batch, channels), (outputs, _, *window) = x.shape[:2], weights.shape
    places, taps = op[2].shape[2:], dims.product(window)
    offsets = widened(op[2]).reshape(batch * parts, *window, count, *places)
    per_axis = []
    for axis, slide in enumerate(declared_slides(op, count)):
        shifts = offsets.slice(1 + count, axis, 1).squeeze(1 + count)
        regular = positions(shifts, 1 + count + axis) * slide.stride - slide.before
        regular = regular + positions(shifts, 1 + axis) * slide.dilation
        per_axis.append(_taps(regular.cast(x.dtype) + shifts))
    image = channels_last(x.reshape(batch * parts, channels // parts, *x.shape[2:]))
    seen = _terms(image, positions(shifts, 0), per_axis).reduce("add", [0], keep=False)
    if mask := op.optional(4):
        seen = seen * widened(mask).reshape(*seen.shape[:-1], 1)
    depth = channels // groups * taps
    columns = channels_first(seen).reshape(batch, groups, depth, dims.product(places))
    sums = multiply(weights.reshape(groups, outputs // groups, depth), columns)
    sums, bias = sums.reshape(batch, outputs, *places), op.optional(3)
    return sums + widened(bias).reshape(outputs, *[1] * count) if bias else sums
