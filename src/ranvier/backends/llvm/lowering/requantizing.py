"""Recognises the requantizations that a product's kernel can do itself: see `scales`."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ranvier import ops
from ranvier.backends.llvm.codegen.target import Target
from ranvier.backends.llvm.lowering.followers import follower
from ranvier.backends.llvm.lowering.scales import plan_ratio, plan_rescale
from ranvier.backends.llvm.machine_ops import Rescale
from ranvier.graph.ir import Graph, Node, Value
from ranvier.graph.op import Op
from ranvier.graph.types import Array, f32, i8, i32, i64, integer_range, u8


class Requantization(NamedTuple):
    nodes: tuple[Node[Op], ...]
    plan: Rescale
    # The bias, and then the plan's floats.
    rows: Array


def find_requantization(
    target: Target, graph: Graph, biased: Value, bias: Array, reach: Array
) -> Requantization | None:
    """Each channel of `biased` is within its `reach` of its bias."""
    chain = _Chain(graph, biased, len(reach))
    if not isinstance(op := chain.next_op, ops.Requantize):
        return _by_ratio(chain, bias, reach) if target.has_vectors_of([f32]) else None
    operands = chain.take(op)
    if not target.can_round_down or not operands or chain.nodes[0].inputs[0] is not biased:
        return None
    multiplier, shift = operands
    planned = plan_rescale(op, multiplier, shift, bias, reach)
    return planned and Requantization(tuple(chain.nodes), *planned)


def _by_ratio(chain: _Chain, bias: Array, reach: Array) -> Requantization | None:
    """ONNX's way: `saturate(round_even(float32(sums) * ratio) + zero_point)`."""
    if (np.abs(bias) + reach).max() > integer_range(i32)[1]:
        return None
    if chain.take(ops.Cast(i64)) is not None and (wide_bias := chain.take(ops.Binary("add"))):
        bias = bias + wide_bias[0]
    is_rectified = chain.take(ops.Clamp(0, np.inf)) is not None
    ratios = chain.take(ops.Cast(f32)) is not None and chain.take(ops.Binary("mul"))
    if not ratios or chain.take(ops.Unary("round_even")) is None:
        return None
    (zero_points,) = chain.take(ops.Binary("add")) or [np.zeros(1)]
    cast = chain.next_op
    if not isinstance(cast, ops.Cast) or cast.dtype not in (i8, u8):
        return None
    chain.take(cast)
    (low, high), zero_point = integer_range(cast.dtype), float(zero_points[0])
    is_usual = zero_point in range(low, high + 1) and (zero_points == zero_point).all()
    if not is_usual or not (ratios[0] > 0).all():
        return None
    zero = int(zero_point)
    plan = Rescale(cast.dtype, zero, 0 if is_rectified else low - zero, high - zero, "ratio")
    rows = plan_ratio(plan, ratios[0], bias, reach)
    return None if rows is None else Requantization(tuple(chain.nodes), plan, rows)


class _Chain:
    """Walks from a value along its only readers."""

    def __init__(self, graph: Graph, value: Value, channels: int) -> None:
        self._graph, self._channels = graph, channels
        self._next = follower(graph, value, channels)
        self.nodes: list[Node[Op]] = []

    @property
    def next_op(self) -> Op | None:
        return self._next.node.op if self._next else None

    def take(self, op: Op) -> list[Array] | None:
        """If the next node is this operator, step over it and give its constants."""
        if self._next is None or self.next_op != op:
            return None
        node, constants = self._next
        # A node that reads the value twice is no step of a chain.
        if len(constants) != len(node.inputs) - 1:
            return None
        self.nodes.append(node)
        self._next = follower(self._graph, node.output, self._channels)
        return constants
