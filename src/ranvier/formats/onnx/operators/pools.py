"""Pools. The core's are channels last, as its convolutions are."""

from __future__ import annotations

from typing import Literal, NamedTuple

from ranvier import ops
from ranvier.formats.onnx.operator import OnnxOperator, lowers
from ranvier.formats.onnx.operators.elementwise import widening
from ranvier.formats.onnx.operators.reductions import merge_from, norm
from ranvier.formats.onnx.operators.windows import (
    auto_pad,
    channels_first,
    channels_last,
    padded_slides,
    reach,
)
from ranvier.formats.recipes import pooling
from ranvier.formats.recipes.elementary import widened
from ranvier.formats.recipes.reduction import plain_mean
from ranvier.formats.recipes.volume import Slide
from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.graph.errors import ShapeError
from ranvier.graph.types import i64
from ranvier.ops.reduction import identity
from ranvier.ops.tensor import Tensor


class Pooling(NamedTuple):
    """Where a pool's windows lie. `slides` pad as far as the last one, `declared` as the file says.

    Along the `empty` axes no window fits.
    """

    window: list[int]
    slides: list[Slide]
    declared: list[Slide]
    empty: list[int]

    @staticmethod
    def of(op: OnnxOperator, x: Tensor) -> Pooling:
        window = op.several("kernel_shape", int)
        if len(window) != x.rank - 2 or min(window, default=0) < 1:
            raise ShapeError(f"a window of {window} does not fit {x.type}")
        declared = padded_slides(op, x, window)
        rounds_up = op.flag("ceil_mode") and not auto_pad(op).startswith("SAME")
        slides, empty = [], []
        for axis, (slide, size) in enumerate(zip(declared, window, strict=True), 2):
            missing = reach(slide, size) - (slide.before + x.shape[axis] + slide.after)
            after = slide.after
            if isinstance(missing, int) and 0 < missing < 2 * slide.stride:
                # ONNX Runtime's count of windows truncates, to 1 or to 0.
                after += missing
                empty += [axis] if missing >= slide.stride else []
            elif rounds_up:
                # A last, partial window counts, unless it would start in the padding.
                after = dims.minimum(after + slide.stride, reach(slide, size)) - 1
            slides.append(slide._replace(after=after))
        return Pooling(window, slides, declared, empty)

    def pool(self, x: Tensor, combine: Literal["max", "add"]) -> Tensor:
        return self.result(pooling.pool(channels_last(x), combine, self.window, self.slides))

    def result(self, pooled: Tensor) -> Tensor:
        """From channels last."""
        pooled = channels_first(pooled)
        for axis in self.empty:
            pooled = pooled.slice(axis, 0, 0)
        return pooled


@lowers("MaxPool")
def max_pool(op: OnnxOperator) -> list[Tensor]:
    x, windows = op[0], Pooling.of(op, op[0])
    largest, by_columns = windows.pool(x, "max"), op.flag("storage_order")
    if not op.wants(1):
        return [largest]
    numbers = x.iota(x.type.size, i64)
    if by_columns:
        numbers = numbers.reshape(*x.shape[:2], *x.shape[:1:-1])
        numbers = numbers.transpose(0, 1, *range(x.rank - 1, 1, -1))
    places = _unfold(numbers.reshape(*x.shape), -1, windows, largest)
    values = _unfold(x, identity("max", x.dtype), windows, largest)
    first = values.apply(ops.ArgReduce("max", x.rank))
    return [largest, places.gather(first, x.rank, x.rank).squeeze(-1)]


def _unfold(x: Tensor, fill: float, windows: Pooling, like: Tensor) -> Tensor:
    """What each window sees, along a new last axis that starts inside the image."""
    for axis, (slide, size) in enumerate(zip(windows.slides, windows.window, strict=True), 2):
        x = pooling.seen(x, axis, size, slide, like.shape[axis], fill).move_axis(axis + 1, -1)
    return merge_from(x, like.rank)


@lowers("AveragePool")
@widening
def average_pool(op: OnnxOperator, x: Tensor) -> Tensor:
    windows, counts_padding = Pooling.of(op, x), op.flag("count_include_pad")
    sums = pooling.pool(channels_last(x), "add", windows.window, windows.slides)
    counts = sums.like(1)
    for axis, (size, slide) in enumerate(zip(windows.window, windows.slides, strict=True), 1):
        extent: Dim = x.shape[axis + 1]
        if counts_padding:
            after = windows.declared[axis - 1].after
            extent += slide.before + after
            slide = slide._replace(before=0, after=slide.after - after)
        inside = pooling.taps_inside(x, extent, size, slide, sums.shape[axis]).cast(x.dtype)
        counts = counts * inside.reshape(*inside.shape, *[1] * (x.rank - 1 - axis))
    return windows.result(sums / counts)


@lowers("LpPool")
@widening
def lp_pool(op: OnnxOperator, x: Tensor) -> Tensor:
    windows = Pooling.of(op, x)
    return norm(x, op.integer("p", 2), lambda terms: windows.pool(terms, "add"))


@lowers("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def global_pool(op: OnnxOperator) -> Tensor:
    x, axes = channels_last(widened(op[0])), range(1, op[0].rank - 1)
    if op.name == "GlobalAveragePool":
        result = plain_mean(x, axes)
    elif op.name == "GlobalMaxPool":
        result = x.reduce("max", axes)
    else:
        result = norm(x, op.integer("p", 2), lambda terms: terms.reduce("add", axes))
    return channels_first(result.cast(op[0].dtype))
