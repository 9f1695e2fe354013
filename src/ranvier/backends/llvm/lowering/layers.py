"""Finds each product or pool, picks its arithmetic, and takes in its bias and requantization."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from ranvier import ops
from ranvier.backends.llvm.codegen.target import Dot, Target
from ranvier.backends.llvm.families import winograd
from ranvier.backends.llvm.families.rescale import plan_rescale
from ranvier.backends.llvm.lowering.folding import choose_fold
from ranvier.backends.llvm.machine_ops import Rescale
from ranvier.graph import dims
from ranvier.graph.ir import Graph, Node, Value
from ranvier.graph.op import Op
from ranvier.graph.types import Array, DType, f32, i16, i32, i64, integer_range, is_float
from ranvier.ops.linear import NO_PADDING, Padding
from ranvier.ops.reduction import identity

_LEAST_WINOGRAD_CHANNELS = 16
_LEAST_WINOGRAD_PIXELS = 64


@dataclass
class Layer:
    """`nodes` are the anchor and those that it absorbs. Its input is stored as `x + offset`."""

    nodes: list[Node[Op]]
    storage: DType
    offset: int = 0
    # What the stored input's border holds.
    fill: float = 0
    dot: Dot | None = None
    # One row of bias per output channel, then the rows of `rescale`.
    parameters: Array | None = field(default=None, repr=False)
    rescale: Rescale | None = None
    # How many output pixels are computed as one: see `folding`.
    fold: int = 1
    winograd: bool = False

    @property
    def padding(self) -> Padding:
        anchor = self.nodes[0]
        if not isinstance(anchor.op, ops.Conv2d | ops.DepthwiseConv2d | ops.Pool2d):
            return NO_PADDING
        (top, bottom), (left, right) = anchor.op.window.padding
        _, height, width, _ = anchor.output.shape
        if self.winograd:
            return (top, bottom + height % 2), (left, right + width % 2)
        return (top, bottom), (left, right + -width % self.fold * anchor.op.window.stride[1])


def find_layer(target: Target, graph: Graph, anchor: Node[Op]) -> Layer:
    op, x = anchor.op, anchor.inputs[0]
    if isinstance(op, ops.Pool2d):
        return Layer([anchor], x.dtype, fill=identity(op.combine, x.dtype))
    assert isinstance(op, ops.Product)
    sums = anchor.output.dtype
    layer = Layer([anchor], sums, -op.input_zero_point, dot=Dot(sums, sums, sums))
    weights = _by_channel(anchor)
    reach = None
    if not is_float(sums):
        low, high = _input_range(x, op.input_zero_point)
        if weights is not None and x.dtype.itemsize <= 2 and weights.dtype.itemsize <= 4:
            reach = np.abs(weights).sum(1, dtype=i64) * max(-low, high)
        if sums == i32 or (reach is not None and reach.max(initial=0) < 1 << 31):
            _choose_dot(target, layer, op, (low, high), weights)
    if weights is not None and layer.dot is not None and layer.dot.sums == sums:
        _absorb(target, graph, layer, weights, reach)
    elif weights is not None and layer.fill:
        layer.parameters = (-int(layer.fill) * weights.sum(1, dtype=i64)).astype(i32)[None]
    if (
        weights is not None
        and _suits_winograd(target, anchor)
        and _fits_winograd(layer, weights, reach)
    ):
        layer.winograd = True
        if layer.parameters is None:
            layer.parameters = np.zeros((1, len(weights)), sums)
    else:
        layer.fold = choose_fold(anchor, target.lanes(sums))
    return layer


def _input_range(x: Value, zero_point: int) -> tuple[int, int]:
    """Bounds on `x - zero_point`, which take in the zero that pads it."""
    low, high = integer_range(x.dtype)
    cast = x.produced_by(ops.Cast)
    clamp = cast.inputs[0].produced_by(ops.Clamp) if cast else None
    # A NaN passes the clamp and becomes 0.
    if clamp and clamp.output.dtype == f32 and low <= clamp.op.low <= 0 <= clamp.op.high <= high:
        low, high = map(int, np.array([clamp.op.low, clamp.op.high], f32))
    return min(low - zero_point, 0), max(high - zero_point, 0)


def _suits_winograd(target: Target, conv: Node[Op]) -> bool:
    """Whether there are channels and pixels enough to pay for the transforms."""
    op, weights = conv.op, conv.inputs[1]
    # A processor without float vectors is a DSP, whose direct products are the faster.
    if not isinstance(op, ops.Conv2d) or not target.has_vectors_of([f32]):
        return False
    channels = min(dims.typical(weights.shape[0]), dims.typical(weights.shape[3]))
    is_large = (dims.product(conv.output.shape[1:3]) < _LEAST_WINOGRAD_PIXELS) is not True
    is_plain = weights.shape[1:3] == (3, 3) and op.window.stride == op.window.dilation == (1, 1)
    return is_plain and is_large and channels >= max(_LEAST_WINOGRAD_CHANNELS, target.lanes(f32))


def _fits_winograd(layer: Layer, weights: Array, reach: Array | None) -> bool:
    """Whether the arithmetic has room for the transforms. Byte products gain nothing by them."""
    conv = layer.nodes[0]
    if reach is None or layer.dot is None:
        return weights.dtype == f32
    assert isinstance(conv.op, ops.Conv2d)
    if (layer.dot.inputs, conv.output.dtype) != (i16, i32):
        return False
    largest = max(map(abs, _input_range(conv.inputs[0], conv.op.input_zero_point)))
    largest = max(winograd.INPUT_GAIN * largest, winograd.WEIGHT_GAIN * int(np.abs(weights).max()))
    return largest < 1 << 15 and int(reach.max()) << winograd.SCALE_BITS < 1 << 31


def _by_channel(anchor: Node[Op]) -> Array | None:
    """Constant weights, less their zero point, as a row per output channel."""
    op, weights = anchor.op, anchor.inputs[1].constant
    assert isinstance(op, ops.Product)
    if weights is None or not weights.size or getattr(op, "groups", 1) > 1:
        return None
    if isinstance(op, ops.Conv2d):
        weights = weights.reshape(len(weights), -1)
    elif isinstance(op, ops.DepthwiseConv2d):
        weights = weights.reshape(-1, weights.shape[2]).T
    elif weights.size == weights.shape[-2] * weights.shape[-1]:
        weights = weights.reshape(weights.shape[-2:]).T
    else:
        return None
    if is_float(weights.dtype):
        return weights
    return np.asarray(weights.astype(f"i{min(2 * weights.itemsize, 8)}") - op.weight_zero_point)


def _choose_dot(
    target: Target, layer: Layer, op: ops.Product, inputs: tuple[int, int], weights: Array | None
) -> None:
    """Take the fastest of the target's ways to multiply that holds both operands."""
    if weights is None:
        bounds = integer_range(layer.nodes[0].inputs[1].dtype)
        least, most = (bound - op.weight_zero_point for bound in bounds)
    else:
        least, most = int(weights.min()), int(weights.max())
    for dot in target.depthwise_dots if isinstance(op, ops.DepthwiseConv2d) else target.matrix_dots:
        low, high = integer_range(dot.inputs)
        # Where zero cannot be stored as 0, the bias makes up for it, which needs known weights.
        zero = 0 if low <= inputs[0] and inputs[1] <= high else low - inputs[0]
        holds_inputs = inputs[1] + zero <= high and (zero == 0 or weights is not None)
        low, high = dot.weight_range or integer_range(dot.weights)
        if holds_inputs and low <= least and most <= high:
            layer.dot, layer.storage = dot, dot.inputs
            layer.offset, layer.fill = zero - op.input_zero_point, zero
            return


def _absorb(
    target: Target, graph: Graph, layer: Layer, weights: Array, reach: Array | None
) -> None:
    sums = layer.nodes[0].output
    channels = len(weights)

    def follower() -> tuple[Node[Op], list[Array]] | None:
        """The only reader of the layer so far, if its other operands are constant per channel."""
        value = layer.nodes[-1].output
        if len(graph.users[value]) != 1 or value in graph.outputs:
            return None
        (node,) = graph.users[value]
        others = [_per_channel(other, channels) for other in node.inputs if other is not value]
        known = [other for other in others if other is not None]
        keeps_shape = [result.shape for result in node.outputs] == [sums.shape]
        return (node, known) if keeps_shape and len(known) == len(others) else None

    bias = np.zeros(channels, sums.dtype)
    if (found := follower()) and found[0].op == ops.Binary("add"):
        layer.nodes.append(found[0])
        bias = found[1][0]
    rows = bias[None]
    is_paired = layer.dot is not None and layer.dot.inputs != sums.dtype
    if target.can_round_down and is_paired and reach is not None and (found := follower()):
        node, operands = found
        if isinstance(node.op, ops.Requantize) and node.inputs[0] is layer.nodes[-1].output:
            multiplier, shift = operands
            if planned := plan_rescale(node.op, multiplier, shift, bias.astype(i64), reach):
                layer.nodes.append(node)
                layer.rescale, rows = planned
    if layer.fill:
        rows = rows.copy()
        rows[0] -= (int(layer.fill) * weights.sum(1, dtype=i64)).astype(rows.dtype)
    if len(layer.nodes) > 1 or layer.fill:
        layer.parameters = rows


def _per_channel(value: Value, channels: int) -> Array | None:
    data = value.constant
    if data is None or (data.size != 1 and not data.size == data.shape[-1] == channels):
        return None
    return np.broadcast_to(data.reshape(-1), (channels,))
