"""Nodes that do nothing, or that have a cheaper spelling."""

from __future__ import annotations

import math

import numpy as np

from ranvier import ops
from ranvier.graph.ir import Node, Value
from ranvier.graph.op import Op
from ranvier.graph.types import DType, boolean, f32, f64, is_float, is_integer
from ranvier.ops.elementwise import BinaryFunction
from ranvier.ops.tensor import Tensor
from ranvier.rewrites.engine import Rewriter, rewrite
from ranvier.rewrites.matching import (
    broadcast_operands,
    is_approximate,
    reapplied,
    unary_operand,
    uniform,
    with_number,
)

# The right operand with which each function returns its left.
_NEUTRAL: dict[BinaryFunction, int] = {
    "add": 0, "sub": 0, "or": 0, "xor": 0, "shift_left": 0, "shift_right": 0,
    "mul": 1, "div": 1, "floor_div": 1, "pow": 1,
}  # fmt: skip


@rewrite(ops.Reshape, ops.BroadcastTo, ops.Pad, ops.Reduce, ops.Cast, ops.Bitcast)
def drop_type_keeping_node(graph: Rewriter, node: Node[Op]) -> Value | None:
    """These operators do nothing unless they change the type."""
    return node.inputs[0] if node.inputs[0].type == node.output.type else None


@rewrite(ops.Slice)
def drop_whole_slice(graph: Rewriter, node: Node[ops.Slice]) -> Value | None:
    (x,) = node.inputs
    forwards = (step > 0 or size == 1 for step, size in zip(node.op.steps, x.shape, strict=True))
    return x if x.type == node.output.type and all(forwards) else None


@rewrite(ops.UpdateSlice)
def drop_overwritten_tensor(graph: Rewriter, node: Node[ops.UpdateSlice]) -> Value | None:
    x, update = node.inputs
    return update if update.type == x.type else None


@rewrite(ops.Concat)
def drop_empty_parts(graph: Rewriter, node: Node[ops.Concat]) -> Value | None:
    parts = [part for part in node.inputs if part.shape[node.op.axis] != 0]
    if len(parts) == 1:
        return parts[0]
    return graph.add(node.op, *parts) if 0 < len(parts) < len(node.inputs) else None


@rewrite(ops.Check)
def drop_passed_check(graph: Rewriter, node: Node[ops.Check]) -> tuple[()] | None:
    holds = node.inputs[0].constant
    return () if holds is not None and holds.all() else None


@rewrite(ops.Binary, only=(*_NEUTRAL, "and"))
def drop_neutral_operand(graph: Rewriter, node: Node[ops.Binary]) -> Value | None:
    """x + 0 and x * 1 are x. Only the sign of a float zero can tell."""
    if (found := with_number(node.output, node.op.function)) is None:
        return None
    x, number = found
    all_true = node.op.function == "and" and number is True
    return x if all_true or number == _NEUTRAL.get(node.op.function) else None


@rewrite(ops.Unary, only=("neg", "not"))
def drop_double_negation(graph: Rewriter, node: Node[ops.Unary]) -> Value | None:
    return unary_operand(node.inputs[0], node.op.function)


@rewrite(ops.Select)
def drop_decided_select(graph: Rewriter, node: Node[ops.Select]) -> Tensor | None:
    condition, if_true, if_false = node.inputs
    if (decision := uniform(condition)) is None:
        return None
    return graph.tensor(if_true if decision else if_false).broadcast_to(*node.output.shape)


@rewrite(ops.Elementwise)
def drop_explicit_broadcast(graph: Rewriter, node: Node[ops.Elementwise]) -> Tensor | None:
    """Elementwise operators broadcast by themselves, if another operand has the whole shape."""
    operands = broadcast_operands(node)
    spreads = [value.produced_by(ops.BroadcastTo) for value in operands]
    if not any(spreads):
        return None
    sources = [s.inputs[0] if s else value for s, value in zip(spreads, operands, strict=True)]
    if all(source.shape != node.output.shape for source in sources):
        return None
    return reapplied(node, list(map(graph.tensor, sources)))


@rewrite(ops.Cast)
def skip_lossless_cast(graph: Rewriter, node: Node[ops.Cast]) -> Tensor | None:
    inner = node.inputs[0].produced_by(ops.Cast)
    if inner is None or not _holds(inner.op.dtype, inner.inputs[0].dtype):
        return None
    (x,), target = inner.inputs, node.op.dtype
    # From a float an integer saturates, while from another integer it wraps.
    saturates = is_float(inner.op.dtype) and is_integer(target) and is_integer(x.dtype)
    return None if saturates and not _holds(target, x.dtype) else graph.tensor(x).cast(target)


def _holds(wide: DType, narrow: DType) -> bool:
    """Whether every value of one type is a value of the other."""
    if wide.kind not in "iuf" or narrow.kind not in "biuf":
        return False
    return narrow == boolean or (wide.itemsize > narrow.itemsize and np.can_cast(narrow, wide))


@rewrite(ops.Binary, only=("pow",))
def expand_small_power(graph: Rewriter, node: Node[ops.Binary]) -> Tensor | None:
    if (found := with_number(node.output, node.op.function)) is None:
        return None
    x, exponent = graph.tensor(found[0]), found[1]
    if exponent == 2:
        return x * x
    if exponent == 0.5:
        return x.unary("sqrt")
    # These round twice, which must not reach a result that is defined to the bit.
    if exponent in (3, -0.5) and x.dtype in (f32, f64) and is_approximate(x.value):
        return x * x * x if exponent == 3 else 1 / x.unary("sqrt")
    return None


@rewrite(ops.Binary, only=("div",))
def multiply_by_exact_reciprocal(graph: Rewriter, node: Node[ops.Binary]) -> Tensor | None:
    """Only a power of two has an exact reciprocal."""
    if (
        node.output.dtype not in (f32, f64)
        or (found := with_number(node.output, node.op.function)) is None
    ):
        return None
    x, divisor = found
    fraction, exponent = math.frexp(divisor)
    if abs(fraction) != 0.5 or abs(exponent) >= -np.finfo(x.dtype).minexp:
        return None
    return graph.tensor(x) * float(1 / divisor)
