"""Cutting, joining and padding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

from ranvier.formats.onnx import sizes
from ranvier.formats.onnx.call import Call, lowers
from ranvier.formats.recipes.indexing import positions
from ranvier.formats.recipes.movement import join
from ranvier.graph import dims
from ranvier.graph.builder import Builder
from ranvier.graph.dims import Dim, Expr
from ranvier.graph.errors import ModelError, ShapeError
from ranvier.graph.limits import MAX_EXTENT
from ranvier.graph.types import i64
from ranvier.ops.elementwise import Relation
from ranvier.ops.movement import PadMode
from ranvier.ops.tensor import Tensor

# Some exporters write ten million, or a billion, for the end of an axis.
_STANDS_FOR_THE_END = 10**7


@lowers("Slice")
def strided_slice(call: Call) -> Tensor:
    x, first, last = call[0], call.listed("starts", 1), call.listed("ends", 2)
    if first is None or last is None:
        raise ModelError("a slice needs its starts and its ends")
    starts, ends = sizes.read(first, saturate=True), sizes.read(last, saturate=True)
    axes = call.axes(3) or range(len(starts))
    steps = call.static(4, "a slice's step").tolist() if call.optional(4) else [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        if step == 0:
            raise ShapeError("a slice's step cannot be zero")
        step = max(-MAX_EXTENT, min(step, MAX_EXTENT))
        x = x.slice(axis, *_span(call.builder, start, end, step, x.shape[x.axis(axis)]), step)
    return x


def _span(builder: Builder, start: Dim, end: Dim, step: int, extent: Dim) -> tuple[Dim, Dim]:
    """Where the slice starts, and its size."""
    if step > 0:
        start, end = (_position(builder, dim, extent, 0, extent) for dim in (start, end))
        length = end - start
    else:
        start = _position(builder, start, extent, 0, extent - 1)
        end = _position(builder, end, extent, -1, extent - 1)
        length = start - end
    if not sizes.is_natural(builder, length) and not sizes.assume(builder, length >= 0):
        length = dims.maximum(length, 0)
    return start, dims.ceil_divide(length, abs(step))


def _position(builder: Builder, index: Dim, extent: Dim, low: int, high: Dim) -> Dim:
    """An index counted from the front, and held between `low` and `high`."""
    if not isinstance(index, Expr):
        if abs(index) >= MAX_EXTENT:
            return high if index > 0 else _at_most(builder, low, high)
        if index >= 0:
            if index >= _STANDS_FOR_THE_END and sizes.assume(builder, high <= index):
                return high
            # A bound of 512 is meant to clamp. One as small as 1 seldom does.
            return _at_most(builder, index, high) if index <= 1 else dims.minimum(index, high)
        usual = index == -1 and (extent - 1 == high or sizes.assume(builder, extent >= 1))
        return extent + index if usual else dims.minimum(dims.maximum(extent + index, low), high)
    if index.range[1] <= 0 and sizes.assume(builder, index < 0):
        index = extent + index
    elif not _is_usually_natural(builder, index):
        index = index + extent * sizes.is_below_zero(index)
    if not sizes.is_natural(builder, index) and not sizes.assume(builder, index >= low):
        index = dims.maximum(index, low)
    return _at_most(builder, index, high)


def _at_most(builder: Builder, index: Dim, high: Dim) -> Dim:
    fits = sizes.is_natural(builder, high - index) or sizes.assume(builder, high >= index)
    return index if fits else dims.minimum(index, high)


@lowers("Concat")
def concat(call: Call) -> Tensor:
    # Exporters join empty tensors whose other extents do not match.
    parts = [part for part in call if part.type.size != 0] or list(call)
    return join(parts, call.integer("axis"))


@lowers("Split")
def split(call: Call) -> list[Tensor]:
    x, axis, count = call[0], call.integer("axis", 0), len(call.outputs)
    extent, given = x.shape[x.axis(axis)], call.listed("split", 1)
    lengths = sizes.read(given, 0, most=count) if given else []
    if not lengths:
        each = dims.ceil_divide(extent, count)
        last = extent - each * (count - 1) if "num_outputs" in call.attributes else each
        lengths = [each] * (count - 1) + [last]
    return pieces(x, axis, lengths)


def pieces(x: Tensor, axis: int, lengths: Sequence[Dim]) -> list[Tensor]:
    start: Dim = 0
    parts = []
    for length in lengths:
        parts.append(x.slice(axis, start, length))
        start = start + length
    x.builder.facts.equal(start, x.shape[axis], because="the parts must add up to the whole")
    return parts


@lowers("Pad")
def pad(call: Call) -> Tensor:
    x, given, fill = call[0], call.listed("pads", 1), call.listed("value", 2)
    amounts, axes = sizes.read(given or call[1]), call.axes(3) or range(x.rank)
    mode = cast(PadMode, call.choice("mode", "constant", "reflect", "edge", "wrap"))
    fill = x.like(0) if fill is None or fill.type.size == 0 else fill.reshape().cast(x.dtype)
    together = {}
    for axis, before, after in zip(axes, amounts[: len(axes)], amounts[len(axes) :], strict=True):
        if given is None or sizes.known(given) or not dims.symbols_of([before, after]):
            together[x.axis(axis)] = before, after
        else:
            # Several extents that are sums of sizes from data would make a huge polynomial.
            x = _padded(x, {x.axis(axis): (before, after)}, fill, mode)
            x = x.slice(axis, 0, sizes.named(call.builder, x.shape[axis]))
    return _padded(x, together, fill, mode)


def _padded(x: Tensor, amounts: dict[int, tuple[Dim, Dim]], fill: Tensor, mode: PadMode) -> Tensor:
    widths: list[tuple[Dim, Dim]] = [(0, 0)] * x.rank
    crops = []
    for axis, pair in amounts.items():
        before, after = widths[axis] = _growth(x, pair[0]), _growth(x, pair[1])
        # A negative amount crops. Doing that last keeps the extent of the result a plain sum.
        start, extent = before - pair[0], x.shape[axis] + pair[0] + pair[1]
        if mode == "constant":
            crops.append((axis, start, extent))
        else:
            x = x.slice(axis, start, extent - before - after)
    x = x.pad(widths, fill, mode)
    for crop in crops:
        x = x.slice(*crop)
    return x


def _growth(x: Tensor, amount: Dim) -> Dim:
    return amount if sizes.is_natural(x.builder, amount) else dims.maximum(amount, 0)


def _is_usually_natural(builder: Builder, dim: Dim) -> bool:
    """Whether the dimension is not negative, which is assumed of one that grows with the inputs."""
    least, most = dims.range_of(dim)
    return sizes.is_natural(builder, dim) or (most > -least and sizes.assume(builder, dim >= 0))


@lowers("Trilu")
def triangle(call: Call) -> Tensor:
    x, diagonal = call[0], call.optional(1)
    offsets = positions(x, -1, i64) - positions(x, -2, i64)
    relation: Relation = ">=" if call.flag("upper", True) else "<="
    return x.where(offsets.compare(relation, diagonal.reshape() if diagonal else 0), 0)
