"""Fills the vectors of a convolution that has few output channels.

Several neighbouring output pixels become the channels of one, under a wider window whose extra
weights are zero. That adds products, but fewer than the idle lanes would have cost. Where a
NaN or an infinity meets those fillers, the kernel notices, and sums again without them.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ranvier import ops
from ranvier.backends.llvm.lowering.arithmetics import Arithmetic, constant_channels
from ranvier.backends.llvm.lowering.layers import ProductLayer
from ranvier.backends.llvm.lowering.products import convolve
from ranvier.backends.llvm.machine_ops import FILLER
from ranvier.graph import dims
from ranvier.graph.types import is_float
from ranvier.ops.linear import Padding
from ranvier.ops.movement import concrete
from ranvier.ops.tensor import Tensor

_LEAST_GAIN = 1.4
# A tile one vector wide loads as often as it multiplies.
_SINGLE_VECTOR_COST = 1.2


@dataclass(frozen=True)
class FoldedConvolution(ProductLayer):
    op: ops.Conv2d
    # How many output pixels are taken as one.
    fold: int

    @classmethod
    def offer(cls, arithmetic: Arithmetic) -> FoldedConvolution | None:
        conv = arithmetic.nodes[0]
        op, lanes = conv.op, arithmetic.target.lanes(conv.output.dtype)
        if not isinstance(op, ops.Conv2d) or op.window.dilation[1] > 1:
            return None
        columns, across = dims.typical(conv.output.shape[2]), op.window.stride[1]
        if not constant_channels(conv):
            return None
        channels, _, width, _ = concrete(conv.inputs[1].shape)

        def cost(fold: int) -> float:
            vectors = max(-(-channels * fold // lanes), _SINGLE_VECTOR_COST)
            return -(-columns // fold) * vectors * (width + (fold - 1) * across)

        best = min(range(1, max(2 * lanes // channels, 1) + 1), key=cost)
        pays = best > 1 and cost(1) >= _LEAST_GAIN * cost(best)
        return cls(arithmetic, op, best) if pays else None

    @property
    def padding(self) -> Padding:
        rows, (left, right) = self.op.window.padding
        spare_pixels = -self.nodes[0].output.shape[2] % self.fold
        return rows, (left, right + spare_pixels * self.op.window.stride[1])

    def lower(self, x: Tensor, *weights: Tensor) -> Tensor:
        arithmetic, result = self.arithmetic, self.nodes[-1].output
        down, across = self.op.window.stride
        if arithmetic.parameters is not None:
            arithmetic = replace(arithmetic, parameters=np.tile(arithmetic.parameters, self.fold))
        window = self.op.window._replace(stride=(down, across * self.fold))
        op, wider = replace(self.op, window=window), self._widened(*weights)
        sums = convolve(arithmetic, op, x, wider, fillers=is_float(wider.dtype))
        pixels = sums.reshape(*sums.shape[:2], sums.shape[2] * self.fold, result.shape[3])
        return pixels.slice(2, 0, result.shape[2]).cast(result.dtype).reshape(*result.shape)

    def _widened(self, weights: Tensor) -> Tensor:
        """A copy of the weights for each pixel, at its place in the wider window."""
        across, filler = self.op.window.stride[1], FILLER
        if is_float(weights.dtype):
            # No real weight may look like the filler, and this turns -0 into 0.
            weights = weights + 0.0
        else:
            filler = self.op.weight_zero_point
        spare = (self.fold - 1) * across
        first, *others = (
            weights.pad([(0, 0), (0, 0), (left, spare - left), (0, 0)], filler)
            for left in range(0, spare + 1, across)
        )
        return first.concat(others, 0)
