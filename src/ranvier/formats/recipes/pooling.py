"""Pools over NHWC images. A quantized result keeps the input's encoding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from ranvier import ops
from ranvier.formats.recipes import volume
from ranvier.formats.recipes.elementary import widened
from ranvier.formats.recipes.quantization import UNBOUNDED, Bounds, activate
from ranvier.formats.recipes.volume import Slide
from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.graph.errors import ShapeError
from ranvier.graph.types import f32, i32, i64, is_float
from ranvier.ops import Window
from ranvier.ops.linear import NO_PADDING
from ranvier.ops.reduction import identity
from ranvier.ops.tensor import Tensor

Combine = Literal["max", "add"]
# A padded image may have this many times the image's pixels, and this many more.
_MOST_GROWTH = 4
_FREE_PIXELS = 1024


def max_pool(
    x: Tensor, size: tuple[int, int], window: Window, activation: Bounds = UNBOUNDED
) -> Tensor:
    pooled = pool2d(x, "max", size, window)
    return activate(pooled.quantized_as(x.quantization), activation)


def average_pool(
    x: Tensor, size: tuple[int, int], window: Window, activation: Bounds = UNBOUNDED
) -> Tensor:
    """Padding is not counted. Integers round halves away from zero."""
    wide = widened(x) if is_float(x.dtype) else x.cast(i32)
    total = pool2d(wide, "add", size, window)
    count = pixel_counts(x, total, size, window)
    if not is_float(x.dtype):
        total = total + total.unary("sign") * (count >> 1)
    mean = total / count.cast(total.dtype)
    return activate(mean.cast(x.dtype).quantized_as(x.quantization), activation)


def l2_pool(
    x: Tensor, size: tuple[int, int], window: Window, activation: Bounds = UNBOUNDED
) -> Tensor:
    wide = x.cast(f32)
    root = average_pool(wide * wide, size, window).unary("sqrt")
    return activate(root, activation).cast(x.dtype)


def pool(x: Tensor, combine: Combine, size: Sequence[int], slides: Sequence[Slide]) -> Tensor:
    """`pool2d` for (batch, *spatial, channels), with any number of spatial axes."""
    if not slides or len(size) != len(slides):
        raise ShapeError(f"a window of {list(size)} does not fit {len(slides)} spatial axes")
    batch, depth, *plane, channels = x.type.expect_rank(len(slides) + 2)
    first, *others = slides
    if not others:
        return pool(x.unsqueeze(1), combine, (1, *size), [Slide(), first]).squeeze(1)
    if len(others) == 1:
        return pool2d(x, combine, (size[0], size[1]), volume.window(*slides))

    planes = pool(x.reshape(batch * depth, *plane, channels), combine, size[1:], others)
    rows = planes.reshape(batch, depth, planes.type.with_shape(*planes.shape[1:-1]).size, channels)
    pooled = pool(rows, combine, (size[0], 1), [first, Slide()])
    return pooled.reshape(*pooled.shape[:2], *planes.shape[1:])


def pool2d(x: Tensor, combine: Combine, size: tuple[int, int], window: Window) -> Tensor:
    """The largest value, or the sum, in each window. It costs what the image does.

    Devices store the padded image, and a window may be far wider than the image. So the part of it
    that only ever sees padding goes, and if much padding is left, each window gathers its pixels.
    """
    _, height, width, _ = x.type.expect_rank(4)
    counts = window.positions(x.builder.facts, (height, width), size)
    rows, down = _trimmed(height, size[0], _slide(window, 0), counts[0])
    columns, across = _trimmed(width, size[1], _slide(window, 1), counts[1])
    size, window = (rows, columns), volume.window(down, across)
    if window.padding == NO_PADDING and window.dilation == (1, 1) and (height, width) == size:
        return x.reduce(combine, (1, 2))
    if not _is_mostly_padding(x, size, window):
        return x.apply(ops.Pool2d(combine, size, window))
    pooled, fill = widened(x), identity(combine, x.dtype)
    for axis, slide in ((1, down), (2, across)):
        # With the other axes merged, no tensor has more than the four that a DSP takes.
        before, extent, after = pooled.shape[:axis], pooled.shape[axis], pooled.shape[axis + 1 :]
        lines = pooled.reshape(dims.product(before), extent, dims.product(after))
        taps = seen(lines, 1, size[axis - 1], slide, counts[axis - 1], fill)
        pooled = taps.reduce(combine, [2], keep=False).reshape(*before, counts[axis - 1], *after)
    return pooled.cast(x.dtype)


def seen(x: Tensor, axis: int, size: int, slide: Slide, count: Dim, fill: float) -> Tensor:
    """What each of `count` windows sees of an axis, along a new axis after it.

    That is never longer than the image. The pixels come first, and then `fill`.
    """
    extent = x.shape[axis]
    x.builder.facts.require(extent >= 1, because="an image must have pixels to be pooled")
    if slide == Slide(size) and count == extent // size:
        return x.slice(axis, 0, count * size).reshape(
            *x.shape[:axis], count, size, *x.shape[axis + 1 :]
        )
    starts = _starts(x, slide, count)
    first, end = (_taps_before(edge, starts, size, slide).unsqueeze(1) for edge in (0, extent))
    taps = first + x.iota(dims.minimum(size, dims.ceil_divide(extent, slide.dilation)), i64)
    inside = taps.compare("<", end)
    places = (starts.unsqueeze(1) + taps * slide.dilation).where(inside, 0).cast(i32)
    inside = inside.reshape(*inside.shape, *[1] * (x.rank - 1 - axis))
    return x.gather(places, axis).where(inside, fill)


def taps_inside(x: Tensor, extent: Dim, size: int, slide: Slide, count: Dim) -> Tensor:
    """How many taps of each of `count` windows lie inside an axis. One number may stand for all."""
    if slide.before == 0 and dims.at_least(0, slide.after) is True:
        return x.like(size, i64)
    starts = _starts(x, slide, count)
    return _taps_before(extent, starts, size, slide) - _taps_before(0, starts, size, slide)


def pixel_counts(x: Tensor, pooled: Tensor, size: tuple[int, int], window: Window) -> Tensor:
    """How many pixels of the image each window sees, as int32 that broadcast over the result."""

    def along(axis: int) -> Tensor:
        extent, count = x.shape[axis + 1], pooled.shape[axis + 1]
        inside = taps_inside(x, extent, size[axis], _slide(window, axis), count).cast(i32)
        return inside.reshape(*inside.shape, *(1,) * (2 - axis)) if inside.rank else inside

    return along(0) * along(1)


def _slide(window: Window, axis: int) -> Slide:
    return Slide(window.stride[axis], window.dilation[axis], *window.padding[axis])


def _starts(x: Tensor, slide: Slide, count: Dim) -> Tensor:
    return x.iota(count, i64) * slide.stride - slide.before


def _taps_before(edge: Dim, starts: Tensor, size: int, slide: Slide) -> Tensor:
    distances = (starts.like(edge) - starts).clamp(0)
    return ((distances + (slide.dilation - 1)) / slide.dilation).clamp(0, size)


def _trimmed(extent: Dim, size: int, slide: Slide, count: Dim) -> tuple[int, Slide]:
    """The same pool along one axis, less the taps and the padding that change nothing."""
    known = dims.static_shape((extent, count, slide.before, slide.after))
    if known is None:
        return size, slide
    pixels, windows, before, _ = known
    travel, gap = (windows - 1) * slide.stride, slide.dilation
    first = min(max(before - travel, 0) // gap, size - 1)
    last = max(min((before + pixels - 1) // gap, size - 1), first)
    after = max(travel + last * gap + 1 - before - pixels, 0)
    return last - first + 1, slide._replace(before=before - first * gap, after=after)


def _is_mostly_padding(x: Tensor, size: tuple[int, int], window: Window) -> bool:
    """Whether, at the least size of the image, padding may make it much larger."""
    pixels = padded = 1
    for axis, (before, after) in enumerate(window.padding):
        least, padding = max(dims.range_of(x.shape[axis + 1])[0], 1), before + after
        # Padding that follows from an open extent is less than the window.
        most = padding if isinstance(padding, int) else (size[axis] - 1) * window.dilation[axis]
        pixels *= least
        padded *= least + most
    return padded > _MOST_GROWTH * pixels + _FREE_PIXELS
