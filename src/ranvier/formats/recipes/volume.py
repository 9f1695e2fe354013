"""Convolution over any number of spatial axes, from the two-dimensional operator.

Tensors are (batch, *spatial, channels). One spatial axis becomes a row of an image; a third, or
more, moves into the batch.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ranvier import ops
from ranvier.formats.recipes.movement import pad_axis
from ranvier.graph.dims import Dim
from ranvier.graph.errors import ShapeError
from ranvier.ops.tensor import Tensor

PLAIN_PRODUCT = ops.Conv2d()


class Slide(NamedTuple):
    """How a window moves along one axis, which is padded by `before` and `after`."""

    stride: int = 1
    dilation: int = 1
    before: Dim = 0
    after: Dim = 0


def window(rows: Slide, columns: Slide) -> ops.Window:
    padding = (rows.before, rows.after), (columns.before, columns.after)
    return ops.Window((rows.stride, columns.stride), (rows.dilation, columns.dilation), padding)


def check_operands(x: Tensor, weights: Tensor, slides: Sequence[Slide], groups: int) -> None:
    if not slides or groups < 1:
        raise ShapeError("a convolution needs a spatial axis and a group")
    x.type.expect_rank(len(slides) + 2)
    weights.type.expect_rank(len(slides) + 2)
    facts = x.builder.facts
    because = "the input's channels must be those of the weights"
    facts.equal(x.shape[-1], weights.shape[-1] * groups, because=because)
    facts.equal(weights.shape[0] % groups, 0, because="the groups must divide the output channels")


def convolve(
    x: Tensor, weights: Tensor, slides: Sequence[Slide], product: ops.Conv2d = PLAIN_PRODUCT
) -> Tensor:
    """Wide sums, for weights of (output channels, *window, input channels per group).

    `product` gives the groups, the zero points and the width of the sums.
    """
    check_operands(x, weights, slides, product.groups)
    first, *others = slides
    if not others:
        return convolve(x.unsqueeze(1), weights.unsqueeze(1), [Slide(), first], product).squeeze(1)
    if len(others) == 1:
        return x.apply(replace(product, window=window(*slides)), weights)

    # The planes under the window go side by side in the channels, so one product sums them all.
    batch, depth, *plane, _ = x.shape
    outputs, taps, *plane_window, channels = weights.shape
    count, _ = window(first, Slide()).positions(x.builder.facts, (depth, 1), (taps, 1))
    padded = pad_axis(x, 1, first.before, first.after, product.input_zero_point)
    starts = x.iota(count).unsqueeze(1) * first.stride
    seen = padded.gather(starts + x.iota(taps) * first.dilation, 1)
    seen = seen.reshape(batch * count, taps, *plane, product.groups, channels).move_axis(1, -2)
    seen = seen.reshape(batch * count, *plane, product.groups * taps * channels)
    flat = weights.move_axis(1, -2).reshape(outputs, *plane_window, taps * channels)
    sums = convolve(seen, flat, others, product)
    return sums.reshape(batch, count, *sums.shape[1:])
