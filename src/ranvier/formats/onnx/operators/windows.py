"""Convolutions, and what they share with pools.

The core's are channels last, so each is wrapped in transposes, which the rewrites then cancel.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ranvier import ops
from ranvier.formats.onnx import sizes
from ranvier.formats.onnx.call import Call, lowers
from ranvier.formats.onnx.scaled import centred, factors, rescaled
from ranvier.formats.recipes import indexing
from ranvier.formats.recipes.elementary import widened
from ranvier.formats.recipes.transposed import convolve_transposed
from ranvier.formats.recipes.volume import Slide, convolve
from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.graph.errors import ShapeError
from ranvier.graph.types import Array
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
    if auto_pad(call) != "NOTSET":
        pads = [0] * 2 * count
    return list(map(Slide, strides, dilations, pads[:count], pads[count:]))


def auto_pad(call: Call) -> str:
    return call.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def reach(slide: Slide, size: Dim) -> Dim:
    return (size - 1) * slide.dilation + 1


def _padded_by(slide: Slide, total: Dim, upper: bool) -> Slide:
    before = total // 2 if upper else total - total // 2
    return slide._replace(before=before, after=total - before)


def padded_slides(call: Call, x: Tensor, window: Sequence[Dim]) -> list[Slide]:
    slides = declared_slides(call, x.rank - 2)
    if auto_pad(call).startswith("SAME"):
        for i, (slide, extent, size) in enumerate(zip(slides, x.shape[2:], window, strict=True)):
            covered = (dims.ceil_divide(extent, slide.stride) - 1) * slide.stride
            total = dims.maximum(covered + reach(slide, size) - extent, 0)
            slides[i] = _padded_by(slide, total, auto_pad(call) == "SAME_UPPER")
    return slides


def _sums(call: Call, x: Tensor, weights: Tensor, zero_points: tuple[int, int] = (0, 0)) -> Tensor:
    """A convolution's wide sums, channels last, whether it is transposed or not."""
    groups = call.integer("group", 1)
    product = ops.Conv2d(
        groups=groups, input_zero_point=zero_points[0], weight_zero_point=zero_points[1]
    )
    if call.name != "ConvTranspose":
        slides = padded_slides(call, x, weights.shape[2:])
        return convolve(channels_last(x), channels_last(weights), slides, product)
    inputs, outputs, *window = weights.shape
    grouped = weights.reshape(groups, inputs // groups, outputs, *window).move_axis(1, -1)
    kernel = grouped.reshape(groups * outputs, *window, inputs // groups)
    return convolve_transposed(channels_last(x), kernel, _crops(call, x, window), product)


def _crops(call: Call, x: Tensor, window: Sequence[Dim]) -> list[Slide]:
    count, automatic = x.rank - 2, auto_pad(call)
    extras = call.several("output_padding", int, [0] * count)
    wanted = call.several("output_shape", int, [])[-count:]
    slides = []
    for i, slide in enumerate(declared_slides(call, count)):
        extent = x.shape[2 + i]
        whole = (extent - 1) * slide.stride + reach(slide, window[i]) + extras[i]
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
    outputs = 0 if call.name == "Conv" else 1
    depth = dims.product(call[1].type.with_extent(outputs, 1).shape)
    pair = factors(call, outputs, depth)
    # A transposed convolution's second axis has the output channels of one group only.
    if pair and (call.name == "Conv" or call.integer("group", 1) == 1 or pair[1].is_uniform):
        a, b = pair
        sums = convolve_integers(call, (a.integers, b.integers), (a.zero_point, b.zero_point))
        return rescaled(call, sums, a.scale.reshape(()) * b.scale, bias, 1 - x.rank, depth)
    sums = _sums(call, x, call[1])
    return channels_first((sums + bias.cast(sums.dtype) if bias else sums).cast(x.dtype))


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
        count = (extent - reach(slide, size)) // slide.stride + 1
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
