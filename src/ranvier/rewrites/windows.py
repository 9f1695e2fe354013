"""Convolutions and pools take over the padding, cropping and rearranging round them."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import TypeAlias

from ranvier import ops
from ranvier.graph import dims
from ranvier.graph.dims import Dim, Shape
from ranvier.graph.ir import Node, Value
from ranvier.ops.linear import NO_PADDING, Padding
from ranvier.ops.movement import concrete
from ranvier.ops.reduction import identity
from ranvier.ops.tensor import Tensor
from ranvier.rewrites.axes import essential_transpose
from ranvier.rewrites.clamps import known_range
from ranvier.rewrites.engine import Rewriter, rewrite
from ranvier.rewrites.layers import private_layer
from ranvier.rewrites.matching import surely_at_least, uniform

Convolution: TypeAlias = ops.Conv2d | ops.DepthwiseConv2d

# Both take six axes: (batch, rows, block rows, columns, block columns, channels), and that as
# the first of them leaves it.
_SPACE_TO_BATCH = (2, 4, 0, 1, 3, 5)
_BATCH_TO_SPACE = (2, 3, 0, 4, 1, 5)


def _padding(rows: tuple[Dim, Dim], columns: tuple[Dim, Dim]) -> Padding:
    return rows, columns


def _spatial_pad(image: Value, window: ops.Window) -> tuple[Value, float, ops.Window] | None:
    """If the image is padded with a number: the bare image, the number, and the wider window."""
    pad = image.produced_by(ops.Pad)
    if pad is None or pad.op.mode != "constant" or (fill := uniform(pad.inputs[1])) is None:
        return None
    batch, rows, columns, channels = pad.op.widths
    if batch != (0, 0) or channels != (0, 0):
        return None
    pairs = zip(window.padding, (rows, columns), strict=True)
    wider = _padding(*((own[0] + more[0], own[1] + more[1]) for own, more in pairs))
    return pad.inputs[0], fill, window._replace(padding=wider)


@rewrite(ops.Conv2d, ops.DepthwiseConv2d)
def fold_pad_into_convolution(graph: Rewriter, node: Node[Convolution]) -> Value | None:
    """conv(pad(x)) becomes conv(x) with wider padding, which saves a copy of the image."""
    if (found := _spatial_pad(node.inputs[0], node.op.window)) is None:
        return None
    image, fill, window = found
    # A convolution pads with real zero, which a quantized tensor stores as its zero point.
    if fill != node.op.input_zero_point:
        return None
    return graph.add(replace(node.op, window=window), image, node.inputs[1])


@rewrite(ops.Pool2d)
def fold_pad_into_pool(graph: Rewriter, node: Node[ops.Pool2d]) -> Value | None:
    pool = node.op
    if (found := _spatial_pad(node.inputs[0], pool.window)) is None:
        return None
    image, fill, window = found
    if fill != identity(pool.combine, image.dtype):
        # Zeros round a ReLU's output never win either, if each window holds a real pixel.
        widths = zip(pool.size, window.padding, strict=True)
        overlaps = all(surely_at_least(size - 1, a + b) for size, (a, b) in widths)
        is_least = pool.combine == "max" and fill <= known_range(image)[0]
        if not (is_least and overlaps and window.dilation == (1, 1)):
            return None
    return graph.add(replace(pool, window=window), image)


@rewrite(ops.Conv2d, ops.DepthwiseConv2d, ops.Pool2d)
def drop_taps_in_padding(graph: Rewriter, node: Node[Convolution | ops.Pool2d]) -> Tensor | None:
    """A window that is wider than the image has taps that only ever see padding."""
    op, (x, *weights) = node.op, map(graph.tensor, node.inputs)
    first_axis = 1 if isinstance(op, ops.Conv2d) else 0
    whole = op.size if isinstance(op, ops.Pool2d) else weights[0].shape[first_axis:][:2]
    size, padding = [*whole], [*op.window.padding]
    for axis, gap in enumerate(op.window.dilation):
        known = dims.static_shape((node.output.shape[axis + 1], size[axis], *padding[axis]))
        if known is None:
            continue
        positions, taps, before, after = known
        travel = (positions - 1) * op.window.stride[axis]
        first = min(_idle_taps(before, travel, gap), taps - 1)
        # The last position may stop short of the end of the padding.
        last = min(_idle_taps(after, travel + op.window.stride[axis] - 1, gap), taps - 1 - first)
        size[axis], padding[axis] = taps - first - last, (before - first * gap, after - last * gap)
        weights = [w.slice(first_axis + axis, first, size[axis]) for w in weights]
    if tuple(size) == whole:
        return None
    window = op.window._replace(padding=_padding(*padding))
    if isinstance(op, ops.Pool2d):
        height, width = concrete(tuple(size))
        return x.apply(ops.Pool2d(op.combine, (height, width), window))
    return x.apply(replace(op, window=window), *weights)


def _idle_taps(padding: int, travel: int, gap: int) -> int:
    """How many taps at one end never leave that end's padding, and can go with some of it."""
    return max(min(-(-(padding - travel) // gap), padding // gap), 0)


@rewrite(ops.Pool2d)
def global_pool_to_reduce(graph: Rewriter, node: Node[ops.Pool2d]) -> Tensor | None:
    (image,), pool = node.inputs, node.op
    if pool.size != image.shape[1:3] or pool.window.padding != NO_PADDING:
        return None
    return graph.tensor(image).reduce(pool.combine, (1, 2))


@rewrite(ops.Pool2d)
def pixel_pool_to_slice(graph: Rewriter, node: Node[ops.Pool2d]) -> Value | None:
    """A window of one pixel only picks pixels."""
    window = node.op.window
    if node.op.size != (1, 1) or window.padding != NO_PADDING:
        return None
    picking = ops.Slice((0, 0, 0, 0), node.output.shape, (1, *window.stride, 1))
    return graph.add(picking, *node.inputs)


@rewrite(ops.Conv2d)
def grouped_to_depthwise(graph: Rewriter, node: Node[ops.Conv2d]) -> Tensor | None:
    """A group for each input channel is a depthwise convolution."""
    image, weights = map(graph.tensor, node.inputs)
    outputs, height, width, depth = weights.shape
    conv = node.op
    if conv.groups == 1 or depth != 1:
        return None
    depthwise = ops.DepthwiseConv2d(
        conv.window,
        input_zero_point=conv.input_zero_point,
        weight_zero_point=conv.weight_zero_point,
        wide=conv.wide,
        may_flush=conv.may_flush,
    )
    taps = weights.move_axis(0, 2).reshape(height, width, conv.groups, outputs // conv.groups)
    return image.apply(depthwise, taps)


@rewrite(ops.Slice)
def fold_crop_into_convolution(graph: Rewriter, node: Node[ops.Slice]) -> Tensor | None:
    """Rows and columns that are cropped away need not be computed, if padding made them."""
    (result,), crop = node.inputs, node.op
    layer = private_layer(graph, result)
    if layer is None or not isinstance(conv := layer.product.op, Convolution):
        return None
    if crop.steps != (1, 1, 1, 1) or crop.sizes[::3] != result.shape[::3]:
        return None
    widths = []
    for axis, (before, after) in enumerate(conv.window.padding, 1):
        stride, start, size = conv.window.stride[axis - 1], crop.starts[axis], crop.sizes[axis]
        before -= start * stride
        after -= (result.shape[axis] - start - size) * stride
        fits = all(surely_at_least(spare, 0) for spare in (before, after, size - 1))
        if not fits and size != result.shape[axis]:
            return None
        widths.append((before, after))
    narrower = replace(conv, window=conv.window._replace(padding=_padding(*widths)))
    with graph.at(layer.product.origin):
        return layer.finish(graph.tensor(graph.add(narrower, *layer.product.inputs)))


@rewrite(ops.Transpose)
def space_to_batch_to_dilation(graph: Rewriter, node: Node[ops.Transpose]) -> Tensor | None:
    """TensorFlow spells a dilated convolution as a plain one on interleaved parts of the image."""
    (blocks,) = node.inputs
    reshape = graph.private(blocks, ops.Reshape)
    layer = private_layer(graph, reshape.inputs[0] if reshape else blocks)
    if layer is None or not isinstance(conv := layer.product.op, Convolution):
        return None
    parts, weights = layer.product.inputs
    reshape = parts.produced_by(ops.Reshape)
    split = (reshape.inputs[0] if reshape else parts).produced_by(ops.Transpose)
    if split is None or conv.window.stride != (1, 1):
        return None
    (batches, rows, columns, channels), results = parts.shape, layer.output.shape[1:]
    extents = sorted({1, *(n for n in split.output.shape if isinstance(n, int) and n)})
    for block in itertools.product(extents, repeat=2):
        batch = dims.floor_divide(batches, block[0] * block[1])
        interleaved = (batch, rows, block[0], columns, block[1], channels)
        splits = _transposes_as(split, interleaved, _SPACE_TO_BATCH)
        if splits and _transposes_as(node, (*block, batch, *results), _BATCH_TO_SPACE):
            image = graph.tensor(split.inputs[0])
            dilated = replace(conv, window=_dilated(conv.window, block))
            with graph.at(layer.product.origin):
                image = image.reshape(batch, rows * block[0], columns * block[1], channels)
                result = layer.finish(image.apply(dilated, graph.tensor(weights)))
            return result.reshape(*node.output.shape)
    return None


def _transposes_as(node: Node[ops.Transpose], shape: Shape, order: tuple[int, ...]) -> bool:
    own = essential_transpose(node.inputs[0].shape, node.op.permutation)
    return own == essential_transpose(shape, order)


def _dilated(window: ops.Window, block: tuple[int, ...]) -> ops.Window:
    pairs = zip(window.padding, block, strict=True)
    return ops.Window(
        dilation=(window.dilation[0] * block[0], window.dilation[1] * block[1]),
        padding=_padding(*((before * n, after * n) for (before, after), n in pairs)),
    )
