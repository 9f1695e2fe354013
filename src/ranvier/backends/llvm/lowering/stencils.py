"""Depthwise convolutions and pools as `Stencil`, with weights in the order that it reads them."""

from __future__ import annotations

import numpy as np

from ranvier import ops
from ranvier.backends.llvm.codegen.target import Target
from ranvier.backends.llvm.families.stencil import arrange_taps
from ranvier.backends.llvm.lowering.layers import Layer
from ranvier.backends.llvm.machine_ops import Rebias, Stencil
from ranvier.graph.types import Array, is_float
from ranvier.ops.linear import NO_PADDING
from ranvier.ops.movement import concrete
from ranvier.ops.tensor import Tensor
from ranvier.schedule.views import Windows

_MOST_FOLDED_PIXELS = 4


def lower_stencil(target: Target, layer: Layer, x: Tensor, weights: Tensor | None = None) -> Tensor:
    op, dot, channels = layer.nodes[0].op, layer.dot, x.shape[3]
    assert isinstance(op, ops.DepthwiseConv2d | ops.Pool2d)
    # Where channels cannot fill a vector, neighbouring pixels do.
    lanes = target.lanes(x.dtype)
    piece = min(lanes, 1 << max(channels, 1).bit_length() - 1) if isinstance(channels, int) else 1
    fold, window = min(lanes // piece, _MOST_FOLDED_PIXELS), op.window._replace(padding=NO_PADDING)
    if isinstance(op, ops.Pool2d):
        return x.apply(Windows(op.size, window)).apply(Stencil(op.combine, piece, fold))
    assert dot is not None and weights is not None
    height, width, channels, _ = concrete(weights.shape)
    starts = np.minimum(np.arange(0, channels, piece), channels - piece)
    order = np.tile(np.arange(piece), fold)
    if dot.inputs != dot.sums:
        order = order[target.pair_order(len(order) // 2)]
    lane_channels = starts[:, None] + order
    if not is_float(dot.weights):
        weights = weights.apply(Rebias(dot.weights, -op.weight_zero_point))
    # One more tap, of zeros, fills up the groups.
    by_tap = weights.reshape(height * width, channels).pad([(0, 1), (0, 0)])
    taps = _tap_numbers(height, width, dot.group)
    places = taps[None, :, :, None, :] * channels + lane_channels[:, None, None, :, None]
    places = places.reshape(*places.shape[:3], len(order) * dot.group)
    operands = [by_tap.reshape(-1).gather(places, 0)]
    if layer.parameters is not None:
        parameters = layer.parameters[:, lane_channels].swapaxes(0, 1)
        operands.append(x.like(parameters, parameters.dtype))
    windows = x.apply(Windows((height, width), window))
    sums = windows.apply(Stencil(dot, piece, fold, layer.rescale), *operands)
    return sums.cast(layer.nodes[-1].output.dtype)


def _tap_numbers(height: int, width: int, group: int) -> Array:
    """Each tap's row-major number, by block, group and member."""
    taps = arrange_taps(height, width, group)
    tops, lefts = np.arange(0, height, taps.block[0]), np.arange(0, width, taps.block[1])
    corners = np.add.outer(tops * width, lefts).reshape(-1, 1, 1)
    offsets = [[y * width + x for (y, x), _ in members] for members in taps.groups]
    counting = [[counts for _, counts in members] for members in taps.groups]
    return np.where(counting, corners + offsets, height * width)
