"""Depthwise convolutions and pools as `Stencil`, with weights in the order that it reads them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ranvier import ops
from ranvier.backends.llvm.codegen.quads import SEGMENT_BYTES, quad_order
from ranvier.backends.llvm.codegen.target import Target
from ranvier.backends.llvm.families.stencil import arrange_taps
from ranvier.backends.llvm.lowering.arithmetics import Arithmetic, Form
from ranvier.backends.llvm.lowering.layers import Layer, ProductLayer
from ranvier.backends.llvm.machine_ops import Stencil
from ranvier.graph.ir import Node
from ranvier.graph.op import Op
from ranvier.graph.types import Array
from ranvier.ops.linear import NO_PADDING
from ranvier.ops.movement import concrete
from ranvier.ops.reduction import identity
from ranvier.ops.tensor import Tensor
from ranvier.schedule.views import Windows

_MOST_FOLDED_PIXELS = 4
# What each further pixel in a vector of bytes adds to its time.
_FOLDING_COST = 0.12


@dataclass(frozen=True)
class Pool(Layer):
    target: Target
    node: Node[ops.Pool2d]

    @property
    def nodes(self) -> tuple[Node[Op], ...]:
        return (self.node,)

    @property
    def form(self) -> Form:
        dtype = self.node.output.dtype
        return Form(dtype, fill=identity(self.node.op.combine, dtype))

    def lower(self, x: Tensor, *weights: Tensor) -> Tensor:
        op = self.node.op
        windows = x.apply(Windows(op.size, op.window._replace(padding=NO_PADDING)))
        return windows.apply(Stencil(op.combine, *_piece_and_fold(self.target, x)))


@dataclass(frozen=True)
class DepthwiseConvolution(ProductLayer):
    window: ops.Window

    @classmethod
    def offer(cls, arithmetic: Arithmetic) -> DepthwiseConvolution | None:
        op = arithmetic.nodes[0].op
        return cls(arithmetic, op.window) if isinstance(op, ops.DepthwiseConv2d) else None

    def lower(self, x: Tensor, *weights: Tensor) -> Tensor:
        arithmetic, dot = self.arithmetic, self.arithmetic.dot
        stored = arithmetic.stored(*weights)
        height, width, channels, _ = concrete(stored.shape)
        piece, fold = _piece_and_fold(arithmetic.target, x)
        if dot.group == 4:
            piece, fold = _thrifty_piece(arithmetic.target.vector_bytes, channels)
        starts = np.minimum(np.arange(0, channels, piece), channels - piece)
        order = np.tile(np.arange(piece), fold)
        if dot.group == 4:
            order = order[quad_order(len(order))]
        elif dot.inputs != dot.sums:
            order = order[arithmetic.target.pair_order(len(order) // 2)]
        lane_channels = starts[:, None] + order
        # One more tap, of zeros, fills up the groups. Floats come in groups of one, and need none.
        by_tap = stored.reshape(height * width, channels).pad([(0, 1), (0, 0)])
        taps = _tap_numbers(height, width, dot.group)
        places = taps[None, :, :, None, :] * channels + lane_channels[:, None, None, :, None]
        places = places.reshape(*places.shape[:3], len(order) * dot.group)
        operands = [by_tap.reshape(-1).gather(places, 0)]
        if arithmetic.parameters is not None:
            parameters = arithmetic.parameters[:, lane_channels].swapaxes(0, 1)
            operands.append(x.like(parameters, parameters.dtype))
        windows = x.apply(Windows((height, width), self.window._replace(padding=NO_PADDING)))
        sums = windows.apply(Stencil(dot, piece, fold, arithmetic.rescale), *operands)
        return sums.cast(self.nodes[-1].output.dtype)


def _piece_and_fold(target: Target, image: Tensor) -> tuple[int, int]:
    """The channels and the pixels in a vector. Where channels cannot fill it, pixels do."""
    lanes, channels = target.lanes(image.dtype), image.shape[3]
    piece = min(lanes, 1 << max(channels, 1).bit_length() - 1) if isinstance(channels, int) else 1
    return piece, min(lanes // piece, _MOST_FOLDED_PIXELS)


def _thrifty_piece(lanes: int, channels: int) -> tuple[int, int]:
    """`_piece_and_fold` for bytes, whose vectors are so long that a last one wastes much."""

    def cost(piece: int) -> float:
        return -(-channels // piece) * piece * (1 + _FOLDING_COST * (lanes // piece - 1))

    pieces = (lanes // fold for fold in (1, 2, 4))
    piece = min((n for n in pieces if SEGMENT_BYTES <= n <= channels), key=cost)
    return piece, lanes // piece


def _tap_numbers(height: int, width: int, group: int) -> Array:
    """Each tap's row-major number, by block, group and member."""
    taps = arrange_taps(height, width, group)
    tops, lefts = np.arange(0, height, taps.block[0]), np.arange(0, width, taps.block[1])
    corners = np.add.outer(tops * width, lefts).reshape(-1, 1, 1)
    offsets = [[tap.row * width + tap.column for tap in members] for members in taps.groups]
    counting = [[tap.counts for tap in members] for members in taps.groups]
    return np.where(counting, corners + offsets, height * width)
