"""3×3 convolutions as `Winograd`, with their weights transformed."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ranvier import ops
from ranvier.backends.llvm.families import winograd
from ranvier.backends.llvm.lowering.arithmetics import Arithmetic, constant_channels
from ranvier.backends.llvm.lowering.layers import ProductLayer, in_order
from ranvier.backends.llvm.lowering.tiles import Size, choose_tile
from ranvier.backends.llvm.machine_ops import Gemm, Winograd
from ranvier.graph import dims
from ranvier.graph.types import f32, i8, is_float
from ranvier.ops.linear import Padding
from ranvier.ops.movement import concrete
from ranvier.ops.tensor import Tensor

_LEAST_CHANNELS = 16
_LEAST_PIXELS = 64
_WEIGHT_BYTES_PER_TILE = 64 << 10
# Filters are transformed this many at a time, which is little enough work to be folded.
_FILTERS_AT_ONCE = 1 << 16


@dataclass(frozen=True)
class WinogradConvolution(ProductLayer):
    op: ops.Conv2d

    @classmethod
    def offer(cls, arithmetic: Arithmetic) -> WinogradConvolution | None:
        conv, target = arithmetic.nodes[0], arithmetic.target
        op = conv.op
        # A processor without float vectors is a DSP, whose direct products are the faster.
        if not isinstance(op, ops.Conv2d) or not target.has_vectors_of([f32]):
            return None
        if not constant_channels(conv):
            return None
        outputs, height, width, depth = concrete(conv.inputs[1].shape)
        is_plain = (height, width) == (3, 3) and op.window.stride == op.window.dilation == (1, 1)
        has_pixels = (dims.product(conv.output.shape[1:3]) < _LEAST_PIXELS) is not True
        has_channels = min(outputs, depth) >= max(_LEAST_CHANNELS, target.lanes(f32))
        pays = is_plain and has_pixels and has_channels and depth <= _FILTERS_AT_ONCE
        gains = winograd.INPUT_GAIN, winograd.WEIGHT_GAIN, 1 << winograd.SCALE_BITS
        return cls(arithmetic, op) if pays and arithmetic.has_room(*gains) else None

    @property
    def padding(self) -> Padding:
        (top, bottom), (left, right) = self.op.window.padding
        _, height, width, _ = self.nodes[0].output.shape
        return (top, bottom + height % 2), (left, right + width % 2)

    def lower(self, x: Tensor, *weights: Tensor) -> Tensor:
        arithmetic, (_, height, width, _) = self.arithmetic, self.nodes[0].output.shape
        target, dot, points = arithmetic.target, arithmetic.dot, self._transformed(*weights)
        (_, depth, channels), lanes = concrete(points.shape), target.lanes(dot.sums)
        # To the pairing of columns, all of them are one panel.
        order = arithmetic.column_order(channels, -(-channels // lanes))
        patches = dims.ceil_divide(height, 2) * dims.ceil_divide(width, 2)
        steps = -(-depth // dot.group)
        size = Size(patches, patches, order.size, steps)
        rows, vectors = choose_tile(target, dot, size, paired=False)
        # Each block reads all the weights, so heavier weights want more patches to a block.
        weight_bytes = winograd.POINTS * depth * order.size * dot.weights.itemsize
        block = rows * min(max(weight_bytes // _WEIGHT_BYTES_PER_TILE, 2), 8)
        product = Gemm(dot, order.size, 1, rows, vectors)
        op = Winograd(product, block, (height, width, channels), arithmetic.rescale)
        packed = dot.packed(in_order(points, order).unsqueeze(1), vectors * lanes)
        given = arithmetic.parameters
        parameters = np.zeros((1, channels), dot.sums) if given is None else given
        ordered = in_order(x.like(parameters, parameters.dtype), order)
        return x.apply(op, packed, ordered, *(weights if is_float(dot.sums) else ()))

    def _transformed(self, weights: Tensor) -> Tensor:
        """(outputs, 3, 3, inputs) as (points, inputs, outputs)."""
        (outputs, _, _, depth), dtype = concrete(weights.shape), self.arithmetic.dot.weights
        transform = weights.like(winograd.WEIGHT_TRANSFORM, i8)
        if is_float(dtype):
            transform = transform.cast(dtype) / (1 << winograd.SCALE_BITS)
        product = ops.MatMul(weight_zero_point=self.op.weight_zero_point)
        by_tap, step, parts = weights.reshape(outputs, 9, depth), _FILTERS_AT_ONCE // depth, []
        for first in range(0, outputs, step):
            some = by_tap.slice(0, first, min(step, outputs - first))
            parts.append(transform.apply(product, some).cast(dtype))
        return parts[0].concat(parts[1:], 0).transpose(1, 2, 0)
