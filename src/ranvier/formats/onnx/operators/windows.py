"""Convolutions and pools.

The core's are channels last, so each is wrapped in transposes, which the rewrites then cancel.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ranvier import ops
from ranvier.formats.onnx import sizes
from ranvier.formats.onnx.call import Call, lowers
from ranvier.formats.onnx.operators.elementwise import widening
from ranvier.formats.onnx.operators.reductions import mean, norm
from ranvier.formats.onnx.scaled import centred, factors, rescaled
from ranvier.formats.recipes import indexing
from ranvier.formats.recipes.elementary import widened
from ranvier.formats.recipes.transposed import convolve_transposed
from ranvier.formats.recipes.volume import Slide, convolve, pool
from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.graph.errors import ShapeError
from ranvier.graph.types import Array, i32, i64
from ranvier.ops.tensor import Tensor


def channels_last(x: Tensor) -> Tensor:
    return x.move_axis(1, -1)


def channels_first(x: Tensor) -> Tensor:
    return x.move_axis(-1, 1)


def declared_slides(call: Call, count: int) -> list[Slide]:
    """The strides, dilations and padding, as the attributes give them."""
    strides, dilations = (call.several(name, int, [1] * count) for name in ("strides", "dilations"))
    pads = call.several("pads", int, [0] * 2 * count)
    if (len(strides), len(dilations), len(pads)) != (count, count, 2 * count):
        raise ShapeError(f"the strides, dilations or pads do not fit {count} spatial axes")
    if min(strides + dilations, default=0) < 1:
        raise ShapeError("strides and dilations start at 1")
    if _auto_pad(call) != "NOTSET":
        pads = [0] * 2 * count
    return list(map(Slide, strides, dilations, pads[:count], pads[count:]))


def _auto_pad(call: Call) -> str:
    return call.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def _reach(slide: Slide, size: Dim) -> Dim:
    return (size - 1) * slide.dilation + 1


def _padded_by(slide: Slide, total: Dim, upper: bool) -> Slide:
    before = total // 2 if upper else total - total // 2
    return slide._replace(before=before, after=total - before)


def _slides(call: Call, x: Tensor, window: Sequence[Dim]) -> list[Slide]:
    slides = declared_slides(call, x.rank - 2)
    if _auto_pad(call).startswith("SAME"):
        for i, (slide, extent, size) in enumerate(zip(slides, x.shape[2:], window, strict=True)):
            covered = (dims.ceil_divide(extent, slide.stride) - 1) * slide.stride
            total = dims.maximum(covered + _reach(slide, size) - extent, 0)
            slides[i] = _padded_by(slide, total, _auto_pad(call) == "SAME_UPPER")
    return slides


def _sums(call: Call, x: Tensor, weights: Tensor, zero_points: tuple[int, int] = (0, 0)) -> Tensor:
    """A convolution's wide sums, channels last, whether it is transposed or not."""
    groups = call.integer("group", 1)
    product = ops.Conv2d(
        groups=groups, input_zero_point=zero_points[0], weight_zero_point=zero_points[1]
    )
    if call.name != "ConvTranspose":
        slides = _slides(call, x, weights.shape[2:])
        return convolve(channels_last(x), channels_last(weights), slides, product)
    inputs, outputs, *window = weights.shape
    grouped = weights.reshape(groups, inputs // groups, outputs, *window).move_axis(1, -1)
    kernel = grouped.reshape(groups * outputs, *window, inputs // groups)
    return convolve_transposed(channels_last(x), kernel, _crops(call, x, window), product)


def _crops(call: Call, x: Tensor, window: Sequence[Dim]) -> list[Slide]:
    count, automatic = x.rank - 2, _auto_pad(call)
    extras = call.several("output_padding", int, [0] * count)
    wanted = call.several("output_shape", int, [])[-count:]
    slides = []
    for i, slide in enumerate(declared_slides(call, count)):
        extent = x.shape[2 + i]
        whole = (extent - 1) * slide.stride + _reach(slide, window[i]) + extras[i]
        if wanted or automatic.startswith("SAME"):
            total = whole - (wanted[i] if wanted else extent * slide.stride)
            slide = _padded_by(slide, dims.maximum(total, 0), automatic == "SAME_UPPER")
            if wanted:
                slide = slide._replace(after=total - slide.before)
        slides.append(slide._replace(after=slide.after - extras[i]))
    return slides


def convolve_integers(
    call: Call,
    operands: tuple[Tensor, Tensor],
    zero_points: tuple[Tensor | Array | None, Tensor | Array | None],
) -> Tensor:
    """The int32 sums, channels first. The zero points broadcast against the operands."""
    (x, input_zero), (weights, weight_zero) = map(centred, operands, zero_points)
    return channels_first(_sums(call, x, weights, (input_zero, weight_zero)))


@lowers("Conv", "ConvTranspose")
def convolution(call: Call) -> Tensor:
    x, bias = call[0], call.optional(2)
    pair = factors(call, 0 if call.name == "Conv" else 1)
    # A transposed convolution's second axis has the output channels of one group only.
    if pair and (call.name == "Conv" or call.integer("group", 1) == 1 or pair[1].is_uniform):
        a, b = pair
        sums = convolve_integers(call, (a.integers, b.integers), (a.zero_point, b.zero_point))
        return rescaled(call, sums, a.scale.reshape(()) * b.scale, bias, 1 - x.rank)
    sums = _sums(call, x, call[1])
    return channels_first((sums + bias.cast(sums.dtype) if bias else sums).cast(x.dtype))


def _with_one_window(slide: Slide, extent: Dim, size: int) -> Slide:
    """ONNX Runtime pools an axis that is shorter than the window by less than a stride."""
    missing = _reach(slide, size) - (slide.before + extent + slide.after)
    is_short = isinstance(missing, int) and 0 < missing < slide.stride
    return slide._replace(after=slide.after + missing) if is_short else slide


def _pool_slides(call: Call, x: Tensor, window: Sequence[int]) -> list[Slide]:
    slides = _slides(call, x, window)
    if _auto_pad(call).startswith("SAME"):
        return slides
    if not call.flag("ceil_mode"):
        return list(map(_with_one_window, slides, x.shape[2:], window))
    # A last, partial window counts, unless it would start in the padding.
    return [
        slide._replace(after=dims.minimum(slide.after + slide.stride, _reach(slide, size)) - 1)
        for slide, size in zip(slides, window, strict=True)
    ]


@lowers("MaxPool")
def max_pool(call: Call) -> list[Tensor]:
    x, window = call[0], call.several("kernel_shape", int)
    slides = _pool_slides(call, x, window)
    largest = channels_first(pool(channels_last(x), "max", window, slides))
    if not call.wants(1):
        return [largest]
    numbers = x.iota(x.type.size, i64)
    if call.flag("storage_order"):
        numbers = numbers.reshape(*x.shape[:2], *x.shape[:1:-1])
        numbers = numbers.transpose(0, 1, *range(x.rank - 1, 1, -1))
    places = _unfold(numbers.reshape(*x.shape), -1, window, slides, largest)
    values = _unfold(x, 0, window, slides, largest)
    matches = values.compare("==", largest.unsqueeze(-1)) & places.compare(">=", 0)
    first = matches.cast(i32).apply(ops.ArgReduce("max", x.rank))
    return [largest, places.gather(first, x.rank, x.rank).squeeze(-1)]


def _taps(x: Tensor, slide: Slide, count: Dim, size: Dim) -> Tensor:
    """The position in the padded axis of each of `size` taps of each of `count` windows."""
    return x.iota(count).unsqueeze(1) * slide.stride + x.iota(size) * slide.dilation


def _unfold(
    x: Tensor, fill: int, window: Sequence[int], slides: Sequence[Slide], like: Tensor
) -> Tensor:
    """What each window of a pool sees, along a new last axis."""
    x = x.pad([(0, 0), (0, 0), *((slide.before, slide.after) for slide in slides)], fill)
    for axis, (slide, size) in enumerate(zip(slides, window, strict=True), 2):
        x = x.gather(_taps(x, slide, like.shape[axis], size), axis).move_axis(axis + 1, -1)
    return x.reshape(*like.shape, dims.product(window))


def _taps_before(edge: Dim, starts: Tensor, slide: Slide, size: int) -> Tensor:
    """For windows that begin at `starts`, how many of their taps lie before a position."""
    distances = (starts.like(edge) - starts).clamp(0)
    return ((distances + (slide.dilation - 1)) / slide.dilation).clamp(0, size)


@lowers("AveragePool")
@widening
def average_pool(call: Call, x: Tensor) -> Tensor:
    window = call.several("kernel_shape", int)
    slides = _pool_slides(call, x, window)
    sums = pool(channels_last(x), "add", window, slides)
    counts = sums.like(1)
    for axis, (slide, declared) in enumerate(zip(slides, _slides(call, x, window), strict=True)):
        size, start, end = window[axis], slide.before, slide.before + x.shape[2 + axis]
        padded_end = end + slide.after
        if call.flag("count_include_pad"):
            start, end = 0, end + declared.after
        if start == 0 and dims.at_least(end, padded_end) is True:
            counts = counts * size
        else:
            starts = x.iota(sums.shape[1 + axis], i64) * slide.stride
            early, late = (_taps_before(edge, starts, slide, size) for edge in (start, end))
            shape = (*starts.shape, *[1] * (len(window) - axis))
            counts = counts * (late - early).cast(x.dtype).reshape(*shape)
    return channels_first(sums / counts)


@lowers("LpPool")
@widening
def lp_pool(call: Call, x: Tensor) -> Tensor:
    window = call.several("kernel_shape", int)
    slides, p = _pool_slides(call, x, window), call.integer("p", 2)
    return channels_first(norm(channels_last(x), p, lambda t: pool(t, "add", window, slides)))


@lowers("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def global_pool(call: Call) -> Tensor:
    x, axes = channels_last(widened(call[0])), range(1, call[0].rank - 1)
    if call.name == "GlobalAveragePool":
        result = mean(x, axes)
    elif call.name == "GlobalMaxPool":
        result = x.reduce("max", axes)
    else:
        result = norm(x, call.integer("p", 2), lambda terms: terms.reduce("add", axes))
    return channels_first(result.cast(call[0].dtype))


@lowers("MaxUnpool")
def max_unpool(call: Call) -> Tensor:
    x, window = call[0], call.several("kernel_shape", int)
    shape = list(x.shape[:2])
    slides = declared_slides(call, x.rank - 2)
    for slide, extent, size in zip(slides, x.shape[2:], window, strict=True):
        shape.append((extent - 1) * slide.stride + size - slide.before - slide.after)
    if given := call.optional(2):
        shape = sizes.read(given, 0)
    zeros = x.like(0).broadcast_to(dims.product(shape))
    indices, values = call[1].reshape(x.type.size), x.reshape(x.type.size)
    return indexing.scatter_elements(zeros, indices, values, 0).reshape(*shape)


@lowers("Col2Im")
def fold_columns(call: Call) -> Tensor:
    """Adds what each tap of each window holds to its pixel of the padded image."""
    x, image = widened(call[0]), sizes.read(call[1], 0)
    block = call.static(2, "the block's shape").tolist()
    batch, depth, _ = x.type.expect_rank(3)
    if min(block, default=0) < 1:
        raise ShapeError(f"a block of {block} is empty")
    slides, channels = declared_slides(call, len(block)), depth // math.prod(block)
    padded = [s.before + extent + s.after for s, extent in zip(slides, image, strict=True)]
    # The pixel for each tap, and for each window.
    taps = windows = x.iota(1)
    for slide, extent, size in zip(slides, padded, block, strict=True):
        count = (extent - _reach(slide, size)) // slide.stride + 1
        taps = (taps.unsqueeze(1) * extent + x.iota(size) * slide.dilation).reshape(-1)
        windows = (windows.unsqueeze(1) * extent + x.iota(count) * slide.stride).reshape(-1)
    pixels = taps.unsqueeze(1) + windows
    call.builder.facts.equal(x.shape[2], pixels.shape[1], because="each window needs a column")
    columns = x.reshape(batch * channels, pixels.type.size).transpose(1, 0)
    zeros = x.like(0).broadcast_to(dims.product(padded), batch * channels)
    sums = zeros.apply(ops.Scatter("add"), pixels.reshape(pixels.type.size), columns)
    result = sums.transpose(1, 0).reshape(batch, channels, *padded)
    for axis, (slide, extent) in enumerate(zip(slides, image, strict=True), 2):
        result = result.slice(axis, slide.before, extent)
    return result.cast(call[0].dtype)
