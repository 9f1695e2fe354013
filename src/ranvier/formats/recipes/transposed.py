"""Transposed convolution as ordinary convolutions.

With stride `s`, output `q * s + p` sees only the taps `p`, `p + s`, `p + 2 * s` and so on. So each
phase `p` is a convolution of stride 1 with its own taps, and no zero is ever put between the
input's pixels. Neighbouring phases with windows alike are one convolution, as extra output
channels, and are then interleaved.

Weights can be filled up with zeros until all phases are alike, which is exact for integers. But
zero times an infinity or a NaN would spoil outputs that the pixel does not reach. So where
the phases of floats would leave vectors half empty, all the taps are channels of one convolution,
and are added up afterwards. Likewise a weight that is not finite would spoil the edges,
where it meets the zeros round the input. With such weights, each product is added to its place.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from ranvier import ops
from ranvier.formats.recipes.control import branch
from ranvier.formats.recipes.elementary import is_finite
from ranvier.formats.recipes.indexing import positions
from ranvier.formats.recipes.movement import dilate_axis, join, pad_axis
from ranvier.formats.recipes.volume import PLAIN_PRODUCT, Slide, check_operands, convolve
from ranvier.graph import dims
from ranvier.graph.dims import Dim, Shape
from ranvier.graph.types import boolean, i64, is_float
from ranvier.ops.tensor import Tensor

# Of the widest vectors, in float32.
_LANES = 16
# Each takes a slice and an addition in the graph.
_MOST_ADDED_TAPS = 32


class _Phases(NamedTuple):
    """A `number` of phases from `first` on, each with `taps` taps.

    The first one's start at `first_tap`, which at position `q` reads the input at `q - lag`.
    """

    first: int
    number: int
    first_tap: int
    taps: Dim
    lag: int


# Gives the part of `_all_phases` that has these phases along each axis.
_PhaseSums = Callable[[Sequence[_Phases]], Tensor]


class _Axis(NamedTuple):
    """The result along one axis is cut from the phases of `positions` positions from `start` on."""

    stride: int
    dilation: int
    start: Dim
    positions: Dim

    @property
    def tap_step(self) -> int:
        """How far apart the taps of one phase are in the window."""
        return self.stride // math.gcd(self.stride, self.dilation)

    @property
    def pixel_step(self) -> int:
        """How far apart the pixels are that they read."""
        return self.dilation // math.gcd(self.stride, self.dilation)

    def phases(self, size: Dim) -> list[_Phases]:
        """The phases that a window of this size reaches, in order."""
        taps, longer = size // self.stride, size % self.stride
        if self.dilation == 1 and isinstance(longer, int):
            early = _Phases(0, longer, 0, taps + 1, lag=0)
            late = _Phases(longer, self.stride - longer, longer, taps, lag=0)
            return [phases for phases in (early, late) if phases.number and phases.taps != 0]
        found = []
        for tap in range(min(self.tap_step, dims.range_of(size)[1])):
            lag, phase = divmod(tap * self.dilation, self.stride)
            found.append(_Phases(phase, 1, tap, dims.ceil_divide(size - tap, self.tap_step), lag))
        return sorted(found, key=lambda phases: phases.first)


def convolve_transposed(
    x: Tensor,
    weights: Tensor,
    slides: Sequence[Slide],
    product: ops.Conv2d = PLAIN_PRODUCT,
    extents: Sequence[Dim] | None = None,
) -> Tensor:
    """Wide sums, for weights of (output channels, *window, input channels per group).

    Along each axis, tap `k` of input `i` adds to output `i * stride + k * dilation - before`.
    So `before` and `after` crop the result, and extend it with zeros where they are negative.
    `extents`, if given, are the spatial extents of the result, and replace `after`.
    """
    check_operands(x, weights, slides, product.groups)
    facts, axes, crops = x.builder.facts, [], []
    for axis, (stride, dilation, before, after) in enumerate(slides, 1):
        facts.require(min(stride, dilation) >= 1, because="strides and dilations start at 1")
        size = weights.shape[axis]
        facts.require(size >= 1, because="a window cannot be empty")
        whole = (x.shape[axis] - 1) * stride + (size - 1) * dilation + 1
        extent = whole - before - after if extents is None else extents[axis - 1]
        facts.require(extent >= 1, because=f"the result's extent of {extent} must be positive")
        start, end = before // stride, (before + extent - 1) // stride + 1
        axes.append(_Axis(stride, dilation, start, end - start))
        crops.append((axis, before % stride, extent))

    def by_phases(_: object, given: Sequence[Tensor]) -> list[Tensor]:
        result = _uncropped(given[0], given[1], product, axes)
        for axis, start, extent in crops:
            result = result.slice(axis, start, extent)
        return [result]

    def by_products(_: object, given: Sequence[Tensor]) -> list[Tensor]:
        return [_scattered(given[0], given[1], product, slides, [extent for *_, extent in crops])]

    return branch(_all_finite(weights), by_phases, by_products, [x, weights])[0]


def _all_finite(weights: Tensor) -> Tensor:
    if not is_float(weights.dtype):
        return weights.like(True, boolean)
    if weights.constant is not None:
        return weights.like(bool(np.isfinite(weights.constant).all()), boolean)
    return is_finite(weights).reduce("min", range(weights.rank), keep=False)


def _scattered(
    x: Tensor, weights: Tensor, product: ops.Conv2d, slides: Sequence[Slide], extents: Sequence[Dim]
) -> Tensor:
    """The definition: every pixel times every tap, added to the place that the two name."""
    count, (outputs, *window, depth) = len(slides), weights.shape
    one_tap = weights.reshape(outputs * dims.product(window), *[1] * count, depth)
    terms = convolve(x, one_tap, [Slide()] * count, product).reshape(
        *x.shape[:-1], outputs, *window
    )
    terms = terms.move_axis(count + 1, -1).move_axis(0, -2)
    places, is_inside = x.like(0, i64), x.like(True, boolean)
    for axis, (slide, extent) in enumerate(zip(slides, extents, strict=True)):
        pixels, taps = (
            positions(terms, each, i64).squeeze(-2, -1) for each in (axis, count + axis)
        )
        along = pixels * slide.stride + taps * slide.dilation - slide.before
        is_inside = is_inside & along.compare(">=", 0) & along.compare("<", extent)
        places = places * extent + along
    # Row 0 collects what is cropped.
    rows, size = (places + 1).where(is_inside, 0).reshape(places.type.size), dims.product(extents)
    zeros = terms.like(0).broadcast_to(size + 1, x.shape[0], outputs)
    sums = zeros.apply(ops.Scatter("add"), rows, terms.reshape(*rows.shape, x.shape[0], outputs))
    return sums.slice(0, 1, size).reshape(*extents, x.shape[0], outputs).move_axis(-2, 0)


def _uncropped(x: Tensor, weights: Tensor, product: ops.Conv2d, axes: Sequence[_Axis]) -> Tensor:
    filled, alike = _filled(weights, axes, product.weight_zero_point)
    are_alike = filled.shape == weights.shape
    if is_float(x.dtype) and product.groups == 1 and _adding_pays(weights.shape, axes, are_alike):
        sums = _adder_of_taps(x, weights, product, axes)
    else:
        if are_alike or not is_float(x.dtype):
            weights, axes = filled, alike
        sums = partial(_sums, x, weights, product, axes)
    uncropped = (axis.positions * axis.stride for axis in axes)
    phases = _all_phases(sums, axes, weights.shape[1:-1])
    return phases.reshape(x.shape[0], *uncropped, weights.shape[0])


def _adding_pays(shape: Shape, axes: Sequence[_Axis], are_alike: bool) -> bool:
    """Whether the phases of such weights would leave lanes idle, and have few taps to add."""
    known = dims.static_shape(shape[:-1])
    if known is None:
        return False
    outputs, *window = known
    taps = [sum(p.taps for p in axis.phases(size)) for axis, size in zip(axes, window, strict=True)]
    # Phases that are alike are the channels of one convolution.
    together = outputs * math.prod(axis.stride for axis in axes)
    is_narrow = together < _LANES if are_alike else outputs < 4 * _LANES and outputs % _LANES != 0
    return is_narrow and 1 < dims.typical(dims.product(taps)) <= _MOST_ADDED_TAPS


def _adder_of_taps(
    x: Tensor, weights: Tensor, product: ops.Conv2d, axes: Sequence[_Axis]
) -> _PhaseSums:
    """One convolution gives every pixel times every tap, and a phase is a sum of its slices."""
    (outputs, *window, depth), slides = weights.shape, []
    for axis, size, extent in zip(axes, window, x.shape[1:-1], strict=True):
        farthest = (size - 1) * axis.dilation // axis.stride
        lead, trail = farthest - axis.start, axis.start + axis.positions - extent
        slides.append(Slide(1, 1, dims.maximum(lead, 0), dims.maximum(trail, 0)))
    columns = outputs * dims.product(window)
    one_tap = weights.move_axis(0, -2).reshape(columns, *[1] * len(axes), depth)
    terms = _beside_positions(convolve(x, one_tap, slides, product), 1, window, outputs)

    def sums(chosen: Sequence[_Phases]) -> Tensor:
        parts = [terms]
        for number, (axis, phases, slide) in enumerate(zip(axes, chosen, slides, strict=True)):
            place, origin = 2 * number + 1, slide.before + axis.start - phases.lag
            parts = [
                part.slice(place, origin - tap * axis.pixel_step, axis.positions).slice(
                    place + 1, phases.first_tap + tap * axis.tap_step, phases.number
                )
                for part in parts
                for tap in range(dims.typical(phases.taps))
            ]
        return reduce(Tensor.__add__, parts)

    return sums


def _filled(weights: Tensor, axes: Sequence[_Axis], zero: int) -> tuple[Tensor, list[_Axis]]:
    """The same convolution with zero weights that make all phases alike."""
    alike = []
    for number, axis in enumerate(axes, 1):
        if axis.stride > 1:
            weights = dilate_axis(weights, number, axis.dilation, zero)
            weights = pad_axis(weights, number, 0, -weights.shape[number] % axis.stride, zero)
        alike.append(axis._replace(dilation=1) if axis.stride > 1 else axis)
    return weights, alike


def _all_phases(sums: _PhaseSums, axes: Sequence[_Axis], window: Sequence[Dim]) -> Tensor:
    """The sums, as (batch, positions and phases for each axis, channels)."""

    def completed(chosen: list[_Phases]) -> Tensor:
        """The sums for these phases of the first axes, and for every phase of the others."""
        if len(chosen) == len(axes):
            return sums(chosen)
        axis, place = axes[len(chosen)], 2 * len(chosen) + 2
        parts, done = [], 0
        for phases in axis.phases(window[len(chosen)]):
            parts.append(pad_axis(completed([*chosen, phases]), place, phases.first - done, 0))
            done = phases.first + phases.number
        return pad_axis(join(parts, place), place, 0, axis.stride - done)

    return completed([])


def _sums(
    x: Tensor,
    weights: Tensor,
    product: ops.Conv2d,
    axes: Sequence[_Axis],
    chosen: Sequence[_Phases],
) -> Tensor:
    """One convolution: the part of `_all_phases` that has these phases."""
    slides, skipped = [], []
    for extent, axis, phases in zip(x.shape[1:-1], axes, chosen, strict=True):
        # Pad just enough to reach the first and the last position.
        lead = phases.lag + (phases.taps - 1) * axis.pixel_step - axis.start
        trail = axis.start + axis.positions - phases.lag - extent
        slides.append(Slide(1, axis.pixel_step, dims.maximum(lead, 0), dims.maximum(trail, 0)))
        skipped.append(dims.maximum(-lead, 0))
    sums = convolve(x, _weights_of(weights, product.groups, axes, chosen), slides, product)
    for number, (axis, start) in enumerate(zip(axes, skipped, strict=True), 1):
        sums = sums.slice(number, start, axis.positions)
    counts = [phases.number for phases in chosen]
    return _beside_positions(sums, product.groups, counts, weights.shape[0] // product.groups)


def _beside_positions(sums: Tensor, groups: int, counts: Sequence[Dim], width: Dim) -> Tensor:
    """Channels that count (group, *counts, width), with each of the counts after its own axis."""
    split = sums.reshape(*sums.shape[:-1], groups, *counts, width)
    group_axis = len(counts) + 1
    spatial = [a for number in range(1, group_axis) for a in (number, number + group_axis)]
    ordered = split.transpose(0, *spatial, group_axis, -1)
    return ordered.reshape(*ordered.shape[:-2], groups * width)


def _weights_of(
    weights: Tensor, groups: int, axes: Sequence[_Axis], chosen: Sequence[_Phases]
) -> Tensor:
    """Weights whose output channels count (group, *phases, channel), with the taps reversed."""
    outputs, *_, depth = weights.shape
    split = weights.reshape(groups, outputs // groups, *weights.shape[1:])
    for number, (axis, phases) in enumerate(zip(axes, chosen, strict=True)):
        place, length = 2 * number + 2, phases.taps * axis.tap_step
        rest = split.shape[place] - phases.first_tap
        # The last tap's row of phases may be short, but only of phases that are not taken.
        split = split.slice(place, phases.first_tap, dims.minimum(rest, length))
        split = pad_axis(split, place, 0, length - split.shape[place])
        rows = (*split.shape[:place], phases.taps, axis.tap_step, *split.shape[place + 1 :])
        split = split.reshape(*rows).flip(place).slice(place + 1, 0, phases.number)
    last = split.rank - 1
    ordered = split.transpose(0, *range(3, last, 2), 1, *range(2, last, 2), last)
    channels = outputs * math.prod(phases.number for phases in chosen)
    return ordered.reshape(channels, *(phases.taps for phases in chosen), depth)
