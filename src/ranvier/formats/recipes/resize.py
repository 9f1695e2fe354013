"""Resizing NHWC images: gathers along rows and columns, at places computed from their numbers."""

from __future__ import annotations

from typing import NamedTuple

from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.graph.types import f32, i8, i32, i64, is_float, u8
from ranvier.ops.tensor import Tensor

# Signed integers are interpolated at places with this many bits of fraction.
_PLACE_BITS = 10


class _Taps(NamedTuple):
    """The two neighbours of each output along an axis, and the weight of the second."""

    axis: int
    lower: Tensor
    upper: Tensor
    weight: Tensor

    def pick(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return x.gather(self.lower, self.axis), x.gather(self.upper, self.axis)


def nearest(
    x: Tensor, size: tuple[Dim, Dim], align_corners: bool = False, half_pixel_centers: bool = False
) -> Tensor:
    _check(x, size)
    for axis, count in enumerate(size, 1):
        numbers = x.iota(count, f32) + (0.5 if half_pixel_centers else 0)
        places = numbers * _ratio(x, axis, count, align_corners)
        whole = places.unary("round_away" if align_corners else "floor").cast(i32)
        x = x.gather(_inside(whole, x, axis), axis)
    return x


def bilinear(
    x: Tensor, size: tuple[Dim, Dim], align_corners: bool = False, half_pixel_centers: bool = False
) -> Tensor:
    _check(x, size)
    find_taps = _float_taps if is_float(x.dtype) or x.dtype == u8 else _integer_taps
    rows, columns = (
        find_taps(x, axis, count, align_corners, half_pixel_centers)
        for axis, count in enumerate(size, 1)
    )
    if x.dtype == u8:
        result = _blend_corners(x.cast(f32), rows, columns) + 0.5
    elif is_float(x.dtype):
        result = _blend(_blend(x.cast(f32), columns), rows)
    else:
        bits, wide = 2 * _PLACE_BITS, i32 if x.dtype == i8 else i64
        fine = _blend(_blend(x.cast(wide), columns), rows)
        # Halves round away from zero.
        result = (fine + (1 << bits - 1) - fine.compare("<", 0).cast(wide)) >> bits
    return result.cast(x.dtype).quantized_as(x.quantization)


def _blend(x: Tensor, taps: _Taps) -> Tensor:
    """An integer result gains the weight's bits of fraction."""
    (lower, upper), weight = taps.pick(x), taps.weight.cast(x.dtype)
    if is_float(x.dtype):
        return lower * (1 - weight) + upper * weight
    return (lower << _PLACE_BITS) + (upper - lower) * weight


def _blend_corners(x: Tensor, rows: _Taps, columns: _Taps) -> Tensor:
    """All four corners in the reference kernel's order, since the result is rounded to a byte."""
    top, bottom = rows.pick(x)
    (top_left, top_right), (bottom_left, bottom_right) = columns.pick(top), columns.pick(bottom)
    down, right = rows.weight, columns.weight
    up, left = 1 - down, 1 - right
    return (
        top_left * up * left
        + bottom_left * down * left
        + top_right * up * right
        + bottom_right * down * right
    )


def _float_taps(x: Tensor, axis: int, count: Dim, align_corners: bool, centers: bool) -> _Taps:
    numbers, ratio = x.iota(count, f32), _ratio(x, axis, count, align_corners)
    places = (numbers + 0.5) * ratio - 0.5 if centers else numbers * ratio
    lower, upper = (_inside(places.unary(way).cast(i32), x, axis) for way in ("floor", "ceil"))
    return _Taps(axis, lower, upper, _along(places - lower.cast(f32), axis))


def _integer_taps(x: Tensor, axis: int, count: Dim, align_corners: bool, centers: bool) -> _Taps:
    one = 1 << _PLACE_BITS
    have, want = _spans(x, axis, count, align_corners)
    ratio = dims.floor_divide(have * one + want // 2, want)
    places = x.iota(count) * ratio + (ratio // 2 - one // 2 if centers else 0)
    lower = _inside(places >> _PLACE_BITS, x, axis)
    upper = _inside(places + (one - 1) >> _PLACE_BITS, x, axis)
    return _Taps(axis, lower, upper, _along(places - lower * one, axis))


def _spans(x: Tensor, axis: int, count: Dim, align_corners: bool) -> tuple[Dim, Dim]:
    """The lengths, in the input and in the output, that are laid over each other."""
    # A single output has no two corners to align.
    ends = dims.minimum(count - 1, 1) if align_corners else 0
    return x.shape[axis] - ends, count - ends


def _ratio(x: Tensor, axis: int, count: Dim, align_corners: bool) -> Tensor:
    have, want = _spans(x, axis, count, align_corners)
    return x.like(have, f32) / want


def _inside(places: Tensor, x: Tensor, axis: int) -> Tensor:
    return places.binary("min", x.shape[axis] - 1).clamp(low=0)


def _along(weights: Tensor, axis: int) -> Tensor:
    return weights.reshape(weights.shape[0], *(1,) * (3 - axis))


def _check(x: Tensor, size: tuple[Dim, Dim]) -> None:
    extents = (*x.type.expect_rank(4)[1:3], *size)
    x.builder.facts.require(
        *(extent >= 1 for extent in extents), because="an image must have pixels to be resized"
    )
