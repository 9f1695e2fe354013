"""Resizing, one axis after the other."""

from __future__ import annotations

from typing import NamedTuple

from ranvier.formats.tosa.operators.numbers import widened
from ranvier.formats.tosa.operators.table import Site, mistyped, operator
from ranvier.formats.tosa.operators.windows import AXES, require_multiple
from ranvier.graph.dims import Dim
from ranvier.graph.types import i32, is_float
from ranvier.ops.tensor import Tensor

_MOST_PIXELS = 16383
_LARGEST_NUMERATOR = 1 << 11
_LARGEST_SHRINK = 16
_WEIGHTED_SUMS = {"i8": "i32", "i16": "i48"}


class _Grid(NamedTuple):
    """Output `i` lies at `(i * denominator + offset) / numerator` in the input."""

    numerator: Dim
    denominator: Dim
    offset: Dim
    border: Dim

    def extent(self, site: Site, given: Dim, name: str) -> Dim:
        n, d, offset, border = self
        reach = _LARGEST_SHRINK * n
        scale = f"the {name}'s scale of {n}/{d}"
        because = (
            f"{scale} must be over 1/{_LARGEST_SHRINK}, its numerator 1 to {_LARGEST_NUMERATOR}"
        )
        site.require(n >= 1, d >= 1, n <= _LARGEST_NUMERATOR, d < reach, because=because)
        because = f"the offset of {offset} is too far out for {scale}"
        site.require(offset >= -n, offset < reach, because=because)
        because = f"the border of {border} is too far out for {scale}"
        site.require(border >= -reach, border < n, because=because)
        span = (given - 1) * n - offset + border
        if not site.rules.is_legacy:
            because = f"with {scale}, the last sample of {given} must lie on the border"
            require_multiple(site, span, d, because=because)
        extent = span // d + 1
        because = f"resizing a {name} of {given} to {extent} needs both to be 1 to {_MOST_PIXELS}"
        site.require(given >= 1, extent >= 1, because=because)
        site.require(given <= _MOST_PIXELS, extent <= _MOST_PIXELS, because=because)
        return extent


@operator(
    "resize",
    "T:4 shape:4 shape:2 shape:2 -> O:4",
    "i8,i8 i8,i32 i16,i16 i16,i48 f16,f16 bf16,bf16 f32,f32",
)
def resize(site: Site, x: Tensor, scale: Tensor, offset: Tensor, border: Tensor) -> Tensor:
    is_bilinear = site.choice("mode", ("NEAREST_NEIGHBOR", "BILINEAR")) == "BILINEAR"
    element = site.operation.operands[0].type.element
    wanted = _WEIGHTED_SUMS.get(element, element) if is_bilinear else element
    if site.result_element != wanted:
        cause = f"this mode turns {element} into {wanted}, not {site.result_element}"
        site.cannot_run(mistyped(cause, site.operation, site.rules))
    scales = site.sizes(scale)
    grids = map(_Grid, scales[::2], scales[1::2], site.sizes(offset), site.sizes(border))
    if is_bilinear:
        x = widened(x) if is_float(x.dtype) else x.cast(site.result_dtype)
    for axis, grid in enumerate(grids, 1):
        x = _resample(x, axis, grid, grid.extent(site, x.shape[axis], AXES[axis]), is_bilinear)
    return x.cast(site.result_dtype)


def _resample(x: Tensor, axis: int, grid: _Grid, extent: Dim, is_bilinear: bool) -> Tensor:
    places = x.iota(extent) * grid.denominator + grid.offset
    whole = places.binary("floor_div", grid.numerator)
    fraction = places - whole * grid.numerator

    def pixels(index: Tensor) -> Tensor:
        return x.gather(index.clamp(0).binary("min", x.shape[axis] - 1), axis)

    if not is_bilinear:
        return pixels(whole + (fraction * 2).compare(">=", grid.numerator).cast(i32))
    weight = fraction.cast(x.dtype).reshape(extent, *(1,) * (x.rank - 1 - axis))
    unit = x.like(grid.numerator)
    if is_float(x.dtype):
        weight, unit = weight / unit, x.like(1)
    return pixels(whole) * (unit - weight) + pixels(whole + 1) * weight
