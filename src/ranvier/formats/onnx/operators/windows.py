"""Convolutions, and what they share with pools.

The core's are channels last, so each is wrapped in transposes, which the rewrites then cancel.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from ranvier import ops
from ranvier.formats.onnx import sizes
from ranvier.formats.onnx.operator import OnnxOperator, at_least, lowers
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


def declared_slides(op: OnnxOperator, count: int) -> list[Slide]:
    """The strides, dilations and padding, as the attributes give them."""
    strides, dilations = (op.several(name, int, [1] * count) for name in ("strides", "dilations"))
    pads = op.several("pads", int, [0] * 2 * count)
    if (len(strides), len(dilations), len(pads)) != (count, count, 2 * count):
        raise ShapeError(f"the strides, dilations or pads do not fit {count} spatial axes")
    if min(strides + dilations, default=0) < 1:
        raise ShapeError("strides and dilations start at 1")
    if auto_pad(op) != "NOTSET":
        pads = [0] * 2 * count
    return list(map(Slide, strides, dilations, pads[:count], pads[count:]))


def check_kernel(op: OnnxOperator, x: Tensor, weights: Tensor) -> None:
    """`kernel_shape` only repeats what the weights say."""
    weights.type.expect_rank(x.rank)
    if stated := op.several("kernel_shape", int, []):
        because = "kernel_shape must be that of the weights"
        op.builder.facts.same_shape(tuple(stated), weights.shape[2:], because=because)
    op.require(op.integer("group", 1) >= 1, because="there must be at least one group")


def auto_pad(op: OnnxOperator) -> str:
    return op.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def reach(slide: Slide, size: Dim) -> Dim:
    return (size - 1) * slide.dilation + 1


def _padded_by(slide: Slide, total: Dim, upper: bool) -> Slide:
    before = total // 2 if upper else total - total // 2
    return slide._replace(before=before, after=total - before)


def padded_slides(op: OnnxOperator, x: Tensor, window: Sequence[Dim]) -> list[Slide]:
    slides = declared_slides(op, x.rank - 2)
    if auto_pad(op).startswith("SAME"):
        for i, (slide, extent, size) in enumerate(zip(slides, x.shape[2:], window, strict=True)):
            covered = (dims.ceil_divide(extent, slide.stride) - 1) * slide.stride
            total = dims.maximum(covered + reach(slide, size) - extent, 0)
            slides[i] = _padded_by(slide, total, auto_pad(op) == "SAME_UPPER")
    return slides


def _sums(
    op: OnnxOperator, x: Tensor, weights: Tensor, zero_points: tuple[int, int] = (0, 0)
) -> Tensor:
    """A convolution's wide sums, channels last, whether it is transposed or not."""
    check_kernel(op, x, weights)
    groups = op.integer("group", 1)
    product = ops.Conv2d(
        groups=groups, input_zero_point=zero_points[0], weight_zero_point=zero_points[1]
    )
    if op.name != "ConvTranspose":
        slides = padded_slides(op, x, weights.shape[2:])
        return convolve(channels_last(x), channels_last(weights), slides, product)
    inputs, outputs, *window = weights.shape
    grouped = weights.reshape(groups, inputs // groups, outputs, *window).move_axis(1, -1)
    kernel = grouped.reshape(groups * outputs, *window, inputs // groups)
    return convolve_transposed(channels_last(x), kernel, _crops(op, x, window), product)


def _crops(op: OnnxOperator, x: Tensor, window: Sequence[Dim]) -> list[Slide]:
    count, automatic = x.rank - 2, auto_pad(op)
    extras = op.several("output_padding", int, [0] * count)
    wanted = op.several("output_shape", int, [])[-count:]
    if len(extras) != count or len(wanted) not in (0, count):
        raise ShapeError(f"the output's padding or shape does not fit {count} spatial axes")
    slides = []
    for i, slide in enumerate(declared_slides(op, count)):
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
    op: OnnxOperator,
    operands: tuple[Tensor, Tensor],
    zero_points: tuple[Tensor | Array | None, Tensor | Array | None],
) -> Tensor:
    """The int32 sums, channels first. The zero points broadcast against the operands."""
    (x, input_zero), (weights, weight_zero) = map(centred, operands, zero_points)
    return channels_first(_sums(op, x, weights, (input_zero, weight_zero)))


@lowers("Conv", "ConvTranspose", ranks=[at_least(3), at_least(3)])
def convolution(op: OnnxOperator) -> Tensor:
    x, bias = op[0], op.optional(2)
    outputs = 0 if op.name == "Conv" else 1
    depth = dims.product(op[1].type.with_extent(outputs, 1).shape)
    pair = factors(op, outputs, depth)
    # A transposed convolution's second axis has the output channels of one group only.
    if pair and (op.name == "Conv" or op.integer("group", 1) == 1 or pair[1].is_uniform):
        a, b = pair
        sums = convolve_integers(op, (a.integers, b.integers), (a.zero_point, b.zero_point))
        return rescaled(op, sums, a.scale.reshape(()) * b.scale, bias, 1 - x.rank, depth)
    sums = _sums(op, x, op[1])
    return channels_first((sums + bias.cast(sums.dtype) if bias else sums).cast(x.dtype))


@lowers("MaxUnpool", ranks=[at_least(3)])
def max_unpool(op: OnnxOperator) -> Tensor:
    x, window = op[0], op.several("kernel_shape", int)
    op.require(len(window) == x.rank - 2, because=f"a window of {window} does not fit {x.type}")
    shape = list(x.shape[:2])
    slides = declared_slides(op, x.rank - 2)
    for slide, extent, size in zip(slides, x.shape[2:], window, strict=True):
        shape.append((extent - 1) * slide.stride + size - slide.before - slide.after)
    if given := op.optional(2):
        shape = sizes.read(given, 0)
    zeros = x.like(0).broadcast_to(dims.product(shape))
    indices, values = op[1].reshape(x.type.size), x.reshape(x.type.size)
    return indexing.scatter_elements(zeros, indices, values, 0).reshape(*shape)


@lowers("Col2Im")
def fold_columns(op: OnnxOperator) -> Tensor:
    """Adds what each tap of each window holds to its pixel of the padded image."""
    x, image = widened(op[0]), sizes.read(op[1], 0)
    block = op.static_integers(2, "the block's shape")
    batch, depth, _ = x.type.expect_rank(3)
    if min(block, default=0) < 1 or len(block) != len(image):
        raise ShapeError(f"a block of {block} is empty, or does not fit {len(image)} axes")
    slides, channels = declared_slides(op, len(block)), depth // math.prod(block)
    padded = [s.before + extent + s.after for s, extent in zip(slides, image, strict=True)]
    counts = [
        (extent - reach(slide, size)) // slide.stride + 1
        for slide, extent, size in zip(slides, padded, block, strict=True)
    ]
    op.builder.facts.equal(x.shape[2], dims.product(counts), because="each window needs a column")
    columns = x.reshape(batch * channels, *block, *counts)
    if all((s.stride, s.dilation) == (size, 1) for s, size in zip(slides, block, strict=True)):
        planes = _tiled(columns, padded)
    else:
        planes = _overlapped(columns, padded, slides)
    result = planes.reshape(batch, channels, *padded)
    for axis, (slide, extent) in enumerate(zip(slides, image, strict=True), 2):
        result = result.slice(axis, slide.before, extent)
    return result.cast(op[0].dtype)


def _tiled(columns: Tensor, image: Sequence[Dim]) -> Tensor:
    """(planes, *taps, *windows) as (planes, *image), for windows that lie side by side."""
    pairs = [(tap + len(image), tap) for tap in range(1, len(image) + 1)]
    covered = [columns.shape[window] * columns.shape[tap] for window, tap in pairs]
    planes = columns.transpose(0, *itertools.chain(*pairs)).reshape(columns.shape[0], *covered)
    return planes.pad([(0, 0), *((0, a - b) for a, b in zip(image, covered, strict=True))])


def _overlapped(x: Tensor, image: Sequence[Dim], slides: Sequence[Slide]) -> Tensor:
    """(planes, *taps, *windows) as (planes, pixels), for any windows."""
    planes, block, counts = x.shape[0], x.shape[1 : -len(image)], x.shape[-len(image) :]
    # The pixel for each tap, and for each window.
    taps = windows = x.iota(1)
    for slide, extent, size, count in zip(slides, image, block, counts, strict=True):
        taps = (taps.unsqueeze(1) * extent + x.iota(size) * slide.dilation).reshape(-1)
        windows = (windows.unsqueeze(1) * extent + x.iota(count) * slide.stride).reshape(-1)
    pixels = taps.unsqueeze(1) + windows
    columns = x.reshape(planes, pixels.type.size).transpose(1, 0)
    zeros = x.like(0).broadcast_to(dims.product(image), planes)
    sums = zeros.apply(ops.Scatter("add"), pixels.reshape(pixels.type.size), columns)
    return sums.transpose(1, 0)
