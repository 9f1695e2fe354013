"""Fills the vectors of a convolution that has few output channels.

Several neighbouring output pixels become the channels of one, under a wider window whose extra
weights are zero. That adds products, but fewer than the idle lanes would have cost.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ranvier import ops
from ranvier.graph.ir import Node
from ranvier.graph.op import Op
from ranvier.graph.types import Array
from ranvier.ops.movement import concrete

_LEAST_GAIN = 1.4
# A tile one vector wide loads as often as it multiplies.
_SINGLE_VECTOR_COST = 1.2


def choose_fold(conv: Node[Op], lanes: int) -> int:
    """How many output pixels to take as one."""
    op, (_, weights), columns = conv.op, conv.inputs, conv.output.shape[-2]
    if not isinstance(op, ops.Conv2d) or op.groups > 1 or op.window.dilation[1] > 1:
        return 1
    if weights.constant is None or not weights.constant.size or not isinstance(columns, int):
        return 1
    channels, _, width, _ = concrete(weights.shape)

    def cost(fold: int) -> float:
        vectors = max(-(-channels * fold // lanes), _SINGLE_VECTOR_COST)
        return -(-columns // fold) * vectors * (width + (fold - 1) * op.window.stride[1])

    best = min(range(1, max(2 * lanes // channels, 1) + 1), key=cost)
    return best if cost(1) >= _LEAST_GAIN * cost(best) else 1


def folded(op: ops.Conv2d, weights: Array, fold: int) -> tuple[ops.Conv2d, Array]:
    channels, height, width, depth = weights.shape
    down, across = op.window.stride
    shape = fold, channels, height, width + (fold - 1) * across, depth
    wider = np.full(shape, op.weight_zero_point, weights.dtype)
    for pixel in range(fold):
        wider[pixel, :, :, pixel * across : pixel * across + width] = weights
    window = op.window._replace(stride=(down, across * fold))
    return replace(op, window=window), wider.reshape(fold * channels, *shape[2:])
