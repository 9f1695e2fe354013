"""Pooling the boxes of an image to a fixed size, a vector of channels at a time."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from ranvier import ops
from ranvier.backends.llvm import arithmetic
from ranvier.backends.llvm.body import FAULT_SLOT, Body
from ranvier.backends.llvm.codegen.values import Ptr, Vec
from ranvier.backends.llvm.family import Family
from ranvier.backends.llvm.loops import cover, nest
from ranvier.graph import dims
from ranvier.graph.dims import Dim, Shape
from ranvier.graph.types import f32, i32


class _Side(NamedTuple):
    """A box along one axis of the image, whose neighbouring pixels are `stride` apart."""

    start: Vec
    end: Vec
    extent: Dim
    stride: Dim
    bins: int


@dataclass(frozen=True)
class Regions(Family):
    """The slots hold the images, the boxes, their images' numbers, and the result."""

    op: ops.RegionOp
    shape: Shape
    count: Dim

    @property
    def work(self) -> Dim:
        return self.count

    def emit(self, body: Body) -> None:
        k, (images, height, width, channels) = body.k, self.shape
        lanes = min(
            k.target.lanes(f32), 1 << dims.typical(dims.maximum(channels, 1)).bit_length() - 1
        )
        with k.loop(body.begin, body.end, runs=True) as box:
            left, top, right, bottom = (
                (body.pointer(2, f32) + (4 * box + i)).load() for i in range(4)
            )
            rows = _Side(top, bottom, height, width * channels, self.op.size[0])
            columns = _Side(left, right, width, channels, self.op.size[1])
            owner = (body.pointer(3, i32) + box).load().cast(k.word)
            is_valid = (owner >= 0) & (owner < k.index(images)) & _fits(rows) & _fits(columns)
            with k.when(~is_valid):
                body.pointer(FAULT_SLOT, k.word).store(1)
                k.leave(0)
            image = body.pointer(1, f32) + k.symbol(owner) * height * width * channels
            with nest(k, [(0, rows.bins), (0, columns.bins)]) as (row, column):
                place = ((box * rows.bins + row) * columns.bins + column) * channels
                for channel, count in cover(k, 0, channels, channels, lanes):
                    pixels, sides = image + channel, ((rows, row), (columns, column))
                    if isinstance(self.op, ops.RoiAlign):
                        pooled = _mean(pixels, count, sides, self.op.samples)
                    else:
                        pooled = _largest(pixels, count, sides)
                    (body.pointer(4, f32) + (place + channel)).store(pooled)


def _round_away(x: Vec) -> Vec:
    return arithmetic.apply(ops.Unary("round_away"), [arithmetic.Element(x, f32)], f32)


def _fits(side: _Side) -> Vec:
    extent = side.start.k.index(side.extent).cast(f32)
    return (side.start >= 0) & (side.start <= side.end) & (side.end <= extent)


def _mean(
    pixels: Ptr, lanes: int, bins: tuple[tuple[_Side, Dim], ...], samples: tuple[int, int]
) -> Vec:
    k = pixels.k
    steps = [(side.end - side.start).maximum(1) / side.bins for side, _ in bins]
    counts = [
        step.like(given) if given else k.target.round(step, "ceil")
        for step, given in zip(steps, samples, strict=True)
    ]

    def along(axis: int, start: Ptr) -> Vec:
        """The mean of the samples along this axis and the next."""
        if axis == len(bins):
            return start.load(lanes)
        (side, number), gap = bins[axis], steps[axis] / counts[axis]
        first = steps[axis] * k.index(number).cast(f32) + side.start + gap / 2
        total, last = k.variable(k.constant(0, f32, lanes)), k.index(side.extent - 1)
        with k.loop(0, samples[axis] or k.symbol(counts[axis]), runs=True) as sample:
            place = (first + gap * k.index(sample).cast(f32)).minimum(last.cast(f32))
            before = place.cast(k.word).minimum(last)
            share = place - before.cast(f32)
            for pixel, weight in ((before, 1 - share), ((before + 1).minimum(last), share)):
                inner = along(axis + 1, start + k.symbol(pixel) * side.stride)
                total.value = inner.multiply_add(weight, total.value)
        return total.value / counts[axis]

    return along(0, pixels)


def _largest(pixels: Ptr, lanes: int, bins: tuple[tuple[_Side, Dim], ...]) -> Vec:
    k, ranges = pixels.k, []
    for side, number in bins:
        first, last = (_round_away(edge) for edge in (side.start, side.end))
        step = (last - first + 1) / side.bins
        low, high = (step * k.index(number + edge).cast(f32) + first for edge in (0, 1))
        end = k.symbol(k.target.round(high, "ceil"))
        ranges.append((k.symbol(low), dims.minimum(end, side.extent)))
    is_empty = k.holds(ranges[0][0] >= ranges[0][1]) | k.holds(ranges[1][0] >= ranges[1][1])
    most = k.variable(is_empty.select(0, k.constant(-math.inf, f32)).splat(lanes))
    with nest(k, ranges, runs=False) as (row, column):
        pixel = (pixels + (row * bins[0][0].stride + column * bins[1][0].stride)).load(lanes)
        most.value = arithmetic.combine("max", most.value, pixel)
    return most.value
