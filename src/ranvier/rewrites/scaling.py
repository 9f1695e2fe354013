"""Scales and shifts round a float product, such as batch normalization, join its constants.

These change rounding, but only of sums whose order is each device's own choice anyway.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ranvier import ops
from ranvier.graph import dims
from ranvier.graph.ir import Node, Value
from ranvier.graph.op import Op
from ranvier.graph.types import Array, f32, f64
from ranvier.ops.movement import concrete
from ranvier.ops.tensor import Tensor
from ranvier.rewrites.engine import Rewriter, rewrite
from ranvier.rewrites.layers import channel_axes, may_copy
from ranvier.rewrites.matching import operand_pairs, per_channel, unary_operand

_FAR_FROM_OVERFLOW = 1e38


class _Affine(NamedTuple):
    """`x * scale + shift`, with float64 constants that vary along the last axis."""

    x: Value
    scale: Array | None = None
    shift: Array | None = None


def _affine(value: Value) -> _Affine | None:
    node = value.producer
    if node is None or value.dtype not in (f32, f64) or not value.shape:
        return None
    if x := unary_operand(value, "neg"):
        return _Affine(x, scale=np.array([-1.0]))
    if not isinstance(node.op, ops.Binary):
        return None
    function = node.op.function
    for x, constant in operand_pairs(value, function):
        numbers = per_channel(constant, x) if x.shape == value.shape else None
        if numbers is None or not np.isfinite(numbers := numbers.astype(f64)).all():
            continue
        if function in ("add", "sub"):
            return _Affine(x, shift=numbers if function == "add" else -numbers)
        if function == "mul" or (function == "div" and numbers.all()):
            return _Affine(x, scale=numbers if function == "mul" else 1 / numbers)
    return None


def _scaled_weights(
    graph: Rewriter, product: Node[ops.Product], scale: Array, axes: tuple[int, ...]
) -> Value | None:
    """The product's weights times a vector that runs along these of their axes."""
    weights = product.inputs[1]
    if not weights.is_constant or weights.dtype != product.output.dtype:
        return None
    if product.op.weight_zero_point or not may_copy(graph, weights):
        return None
    shape = [extent if axis in axes else 1 for axis, extent in enumerate(concrete(weights.shape))]
    scaled = graph.tensor(weights) * (
        scale.reshape(()) if scale.size == 1 else scale.reshape(shape)
    )
    return scaled.value if scaled.is_constant and _is_finite(scaled, weights, scale) else None


def _is_finite(scaled: Tensor, weights: Value, scale: Array) -> bool:
    """The extremes nearly always show it, which spares working out the scaled weights."""
    data = np.asarray(weights.constant)
    if data.dtype in (f32, f64):
        largest = max(float(data.max(initial=0)), -float(data.min(initial=0)))
        if max(largest, 1) * float(np.abs(scale).max(initial=0)) < _FAR_FROM_OVERFLOW:
            return True
    return bool(np.isfinite(np.asarray(scaled.constant)).all())


@rewrite(ops.Binary, ops.Unary, only=("add", "sub", "mul", "div", "neg"))
def fold_into_weights_and_bias(graph: Rewriter, node: Node[Op]) -> Tensor | None:
    """(x @ w + b) * s + t becomes x @ (w * s) + (b * s + t)."""
    operand = next((value for value in node.inputs if not value.is_constant), None)
    if operand is None or graph.users(operand) > 1:
        return None
    product, bias = operand.produced_by(ops.Product), None
    if product is None and (add := operand.produced_by(ops.Binary)):
        products = (graph.private(value, ops.Product) for value in add.inputs)
        product = next(filter(None, products), None)
        biased = _affine(operand) if product else None
        if biased is None or (bias := biased.shift) is None:
            return None
    step = _affine(node.output) if product else None
    if product is None or step is None:
        return None
    sums = graph.tensor(product.output)
    if step.scale is None:
        return None if bias is None else sums + (bias + step.shift)
    weights = _scaled_weights(graph, product, step.scale, channel_axes(product))
    if weights is None:
        return None
    with graph.at(product.origin):
        sums = graph.tensor(graph.add(product.op, product.inputs[0], weights))
        return sums if bias is None else sums + bias * step.scale


@rewrite(ops.Product)
def fold_input_scale_into_weights(graph: Rewriter, node: Node[ops.Product]) -> Value | None:
    """(x * s) @ w becomes x @ (s * w). A shift stays: padding and cancellation would see it."""
    x, weights = node.inputs
    step = _affine(x) if graph.users(x) == 1 and not node.op.input_zero_point else None
    if step is None or step.scale is None:
        return None
    if isinstance(node.op, ops.Conv2d) and node.op.groups > 1:
        return None
    # Scaling a few inputs costs nothing, and weights left as they are may be stored narrower.
    if x.type.is_static and 64 * dims.typical(x.type.size) < dims.typical(weights.type.size):
        return None
    rank = len(weights.shape)
    depth_axis = rank - 1 if isinstance(node.op, ops.Conv2d) else rank - 2
    scaled = _scaled_weights(graph, node, step.scale, (depth_axis,))
    return None if scaled is None else graph.add(node.op, step.x, scaled)
