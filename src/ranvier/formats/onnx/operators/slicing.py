"""Cutting, joining and padding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, cast

from ranvier.formats.onnx import sizes
from ranvier.formats.onnx.clamps import Clamps
from ranvier.formats.onnx.operator import OnnxOperator, lowers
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
def strided_slice(op: OnnxOperator) -> Tensor:
    x, first, last = op[0], op.listed("starts", 1), op.listed("ends", 2)
    if first is None or last is None:
        raise ModelError("a slice needs its starts and its ends")
    starts, ends = sizes.read(first, saturate=True), sizes.read(last, saturate=True)
    axes = op.axes(3) or range(len(starts))
    steps = op.static_integers(4, "the steps") if op.optional(4) else [1] * len(starts)
    if not len(axes) == len(starts) == len(ends) == len(steps):
        raise ShapeError("a slice needs as many ends, axes and steps as starts")
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        if step == 0:
            raise ShapeError("a slice's step cannot be zero")
        step = max(-MAX_EXTENT, min(step, MAX_EXTENT))
        bounds = _Bounds(op.builder, op.scope.clamps, x.shape[x.axis(axis)])
        x = x.slice(axis, *bounds.span(start, end, step), step)
    return x


class _Bounds(NamedTuple):
    """Works out the bounds of a slice along an axis of this extent."""

    builder: Builder
    clamps: Clamps
    extent: Dim

    def span(self, start: Dim, end: Dim, step: int) -> tuple[Dim, Dim]:
        """Where the slice starts, and its size."""
        last = self.extent - 1
        if step > 0:
            start, end = (self._from_front(index, self.extent) for index in (start, end))
            # A bound of 512 is meant to clamp. One as small as 1 seldom does.
            is_limit = isinstance(end, int) and end > 1
            end = dims.minimum(end, self.extent) if is_limit else self._at_most(end, self.extent)
            length = self._at_most(end - start, end)
            start = self._at_most(self._at_least(start, 0), self.extent)
        else:
            start = self._at_most(self._at_least(self._from_front(start, last), 0), last)
            length = start - self._at_least(self._from_front(end, last), -1)
        return start, dims.ceil_divide(self._at_least(length, 0), abs(step))

    def _from_front(self, index: Dim, farthest: Dim) -> Dim:
        if isinstance(index, Expr):
            if index == -self.extent:
                return 0
            if index.range[1] <= 0:
                return index + self.extent * self._at_most(1, -index)
            return index + self.extent * dims.minimum(self._at_least(0, -index), 1)
        if index <= -MAX_EXTENT:
            return -1
        is_end = index >= _STANDS_FOR_THE_END and self.builder.assume(farthest <= index)
        if is_end or index >= MAX_EXTENT:
            return farthest
        return index if index >= 0 else self.extent + index

    def _at_most(self, dim: Dim, high: Dim) -> Dim:
        return self.clamps.at_most(self.builder, dim, high)

    def _at_least(self, dim: Dim, low: Dim) -> Dim:
        return self.clamps.at_least(self.builder, dim, low)


@lowers("Concat")
def concat(op: OnnxOperator) -> Tensor:
    # Exporters join empty tensors whose other extents do not match.
    parts = [part for part in op if part.type.size != 0] or op.inputs
    return join(parts, op.integer("axis"))


@lowers("Split")
def split(op: OnnxOperator) -> list[Tensor]:
    x, axis, count = op[0], op.integer("axis", 0), len(op.outputs)
    extent, given = x.shape[x.axis(axis)], op.listed("split", 1)
    lengths = sizes.read(given, 0, most=count) if given else []
    if not count or op.integer("num_outputs", count) != count:
        raise ModelError(f"it has {count} outputs, which is not the number of its parts")
    if not lengths:
        each = dims.ceil_divide(extent, count)
        last = extent - each * (count - 1) if "num_outputs" in op.attributes else each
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
def pad(op: OnnxOperator) -> Tensor:
    x, given, fill = op[0], op.listed("pads", 1), op.listed("value", 2)
    amounts, axes = sizes.read(given or op[1]), op.axes(3) or range(x.rank)
    mode = cast(PadMode, op.choice("mode", "constant", "reflect", "edge", "wrap"))
    fill = x.like(0) if fill is None or fill.type.size == 0 else fill.reshape().cast(x.dtype)
    if len(amounts) != 2 * len(axes):
        raise ShapeError(f"there are {len(amounts)} amounts of padding for {len(axes)} axes")
    together = {}
    for axis, before, after in zip(axes, amounts[: len(axes)], amounts[len(axes) :], strict=True):
        if given is None or sizes.known(given) or not dims.symbols_of([before, after]):
            together[x.axis(axis)] = before, after
        else:
            # Several extents that are sums of sizes from data would make a huge polynomial.
            x = _padded(x, {x.axis(axis): (before, after)}, fill, mode)
            x = x.slice(axis, 0, sizes.named(op.builder, x.shape[axis]))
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


@lowers("Trilu")
def triangle(op: OnnxOperator) -> Tensor:
    x, diagonal = op[0], op.optional(1)
    offsets = positions(x, -1, i64) - positions(x, -2, i64)
    relation: Relation = ">=" if op.flag("upper", True) else "<="
    return x.where(offsets.compare(relation, diagonal.reshape() if diagonal else 0), 0)
