"""Resizing, one axis after the other."""

from __future__ import annotations

from typing import NamedTuple

from ranvier.formats.tosa.elements import BLOCK_SCALED
from ranvier.formats.tosa.module import invalid
from ranvier.formats.tosa.operators.numbers import widened
from ranvier.formats.tosa.operators.table import TosaOperator, mistyped, operator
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

    def extent(self, op: TosaOperator, given: Dim, name: str) -> Dim:
        n, d, offset, border = self
        reach = _LARGEST_SHRINK * n
        scale = f"the {name}'s scale of {n}/{d}"
        because = (
            f"{scale} must be over 1/{_LARGEST_SHRINK}, its numerator 1 to {_LARGEST_NUMERATOR}"
        )
        op.require(n >= 1, d >= 1, n <= _LARGEST_NUMERATOR, d < reach, because=because)
        because = f"the offset of {offset} is too far out for {scale}"
        op.require(offset >= -n, offset < reach, because=because)
        because = f"the border of {border} is too far out for {scale}"
        op.require(border >= -reach, border < n, because=because)
        span = (given - 1) * n - offset + border
        if not op.rules.is_legacy:
            because = f"with {scale}, the last sample of {given} must lie on the border"
            require_multiple(op, span, d, because=because)
        extent = span // d + 1
        because = f"resizing a {name} of {given} to {extent} needs both to be 1 to {_MOST_PIXELS}"
        op.require(given >= 1, extent >= 1, because=because)
        op.require(given <= _MOST_PIXELS, extent <= _MOST_PIXELS, because=because)
        return extent


@operator(
    "resize",
    "T:4 shape:4 shape:2 shape:2 -> O:4",
    "i8,i8 i8,i32 i16,i16 i16,i48 f16,f16 bf16,bf16 f32,f32",
    draft=f"f8E4M3FN,f8E4M3FN f8E5M2,f8E5M2 {BLOCK_SCALED},{BLOCK_SCALED}",
)
def resize(op: TosaOperator, x: Tensor, scale: Tensor, offset: Tensor, border: Tensor) -> Tensor:
    is_bilinear = op.enumeration("mode", ("NEAREST_NEIGHBOR", "BILINEAR")) == "BILINEAR"
    element = op.operation.operands[0].type.element
    if is_bilinear and element == BLOCK_SCALED:
        raise invalid("block-scaled values can only be resized to their nearest neighbours")
    wanted = _WEIGHTED_SUMS.get(element, element) if is_bilinear else element
    if op.result_element != wanted:
        cause = f"this mode turns {element} into {wanted}, not {op.result_element}"
        op.cannot_run(mistyped(cause, op.operation, op.rules))
    scales = op.sizes(scale)
    grids = map(_Grid, scales[::2], scales[1::2], op.sizes(offset), op.sizes(border))
    if is_bilinear:
        x = widened(x) if is_float(x.dtype) else x.cast(op.result_dtype)
    for axis, grid in enumerate(grids, 1):
        x = _resample(x, axis, grid, grid.extent(op, x.shape[axis], AXES[axis]), is_bilinear)
    return x.cast(op.result_dtype)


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
