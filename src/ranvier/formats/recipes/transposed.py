"""Transposed convolution as one ordinary convolution.

With stride `s`, output `q * s + p` sees only the taps `p`, `p + s`, `p + 2 * s` and so on. So each
phase `p` is a convolution of stride 1 with its own taps. All phases are computed as extra output
channels and then interleaved, and no zero is ever put between the input's pixels. Phases with
fewer taps are filled up with zero weights, which turn an infinite input into NaN.
"""

from __future__ import annotations

from collections.abc import Sequence

from ranvier import ops
from ranvier.formats.recipes.movement import dilate_axis, pad_axis
from ranvier.formats.recipes.volume import PLAIN_PRODUCT, Slide, check_operands, convolve
from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.ops.tensor import Tensor


def convolve_transposed(
    x: Tensor,
    weights: Tensor,
    slides: Sequence[Slide],
    product: ops.Conv2d = PLAIN_PRODUCT,
    extents: Sequence[Dim] | None = None,
) -> Tensor:
    """Wide sums, for weights of (output channels, *window, input channels per group).

    Along each axis, tap `k` of input `i` adds to output `i * stride + k * dilation - before`.
    So `before` and `after` crop the result, and extend it with zeros where they are negative.
    `extents`, if given, are the spatial extents of the result, and replace `after`.
    """
    check_operands(x, weights, slides, product.groups)
    facts, zero = x.builder.facts, product.weight_zero_point
    inner, crops = [], []
    for axis, (stride, dilation, before, after) in enumerate(slides, 1):
        facts.require(min(stride, dilation) >= 1, because="strides and dilations start at 1")
        size = weights.shape[axis]
        facts.require(size >= 1, because="a window cannot be empty")
        whole = (x.shape[axis] - 1) * stride + (size - 1) * dilation + 1
        extent = whole - before - after if extents is None else extents[axis - 1]
        facts.require(extent >= 1, because=f"the result's extent of {extent} must be positive")
        if stride > 1 and dilation > 1:
            weights, dilation = dilate_axis(weights, axis, dilation, zero), 1
        taps = dims.ceil_divide(weights.shape[axis], stride)
        missing = taps * stride - weights.shape[axis]
        weights = pad_axis(weights, axis, 0, missing, zero)

        # Pad just enough to reach the first and the last position that the crop keeps.
        overhang = (taps - 1) * dilation
        lead = dims.maximum(overhang - before // stride, 0)
        trail = dims.maximum((before + extent - 1) // stride - (x.shape[axis] - 1), 0)
        inner.append(Slide(1, dilation, lead, trail))
        crops.append((axis, before - (overhang - lead) * stride, extent))

    strides = [slide.stride for slide in slides]
    sums = convolve(x, _split_phases(weights, strides, product.groups), inner, product)
    result = _interleave(sums, strides, product.groups, weights.shape[0])
    for axis, start, extent in crops:
        result = result.slice(axis, start, extent)
    return result


def _split_phases(weights: Tensor, strides: Sequence[int], groups: int) -> Tensor:
    """Weights whose output channels count (group, *phases, channel), with the taps reversed."""
    outputs, *size, depth = weights.shape
    taps = [extent // stride for extent, stride in zip(size, strides, strict=True)]
    pairs = (extent for pair in zip(taps, strides, strict=True) for extent in pair)
    split = weights.reshape(groups, outputs // groups, *pairs, depth)
    last = split.rank - 1
    ordered = split.transpose(0, *range(3, last, 2), 1, *range(2, last, 2), last)
    merged = ordered.reshape(outputs * dims.product(strides), *taps, depth)
    for axis in range(1, merged.rank - 1):
        merged = merged.flip(axis)
    return merged


def _interleave(sums: Tensor, strides: Sequence[int], groups: int, outputs: Dim) -> Tensor:
    """Move the phases from the channels into space."""
    if all(stride == 1 for stride in strides):
        return sums
    batch, *positions, _ = sums.shape
    group_axis = len(strides) + 1
    split = sums.reshape(batch, *positions, groups, *strides, outputs // groups)
    spatial = (a for axis in range(1, group_axis) for a in (axis, axis + group_axis))
    extents = (count * stride for count, stride in zip(positions, strides, strict=True))
    return split.transpose(0, *spatial, group_axis, -1).reshape(batch, *extents, outputs)
