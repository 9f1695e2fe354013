"""What rules ask about values and nodes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ranvier import ops
from ranvier.graph import dims
from ranvier.graph.dims import Dim, Shape
from ranvier.graph.ir import Node, Value
from ranvier.graph.op import Op
from ranvier.graph.types import Array, is_float
from ranvier.ops.elementwise import BinaryFunction, UnaryFunction
from ranvier.ops.tensor import Tensor

# How far a rule looks up a chain of nodes. The bound keeps rewriting linear in time.
REACH = 16


def uniform(value: Value) -> Any:
    """The one number that fills a constant, or None."""
    data = value.constant
    if data is None or not data.size:
        return None
    first = data.item(0)
    if data.size > 1 and (data.item(-1) != first or not _same_bits(data)):
        return None
    return first


def _same_bits(data: Array) -> bool:
    bits = data.tobytes()
    return bits == bits[: data.itemsize] * data.size


def surely_at_least(a: Dim, b: Dim) -> bool:
    return dims.at_least(a, b) is True


def unary_operand(value: Value, function: UnaryFunction) -> Value | None:
    node = value.produced_by(ops.Unary)
    return node.inputs[0] if node and node.op.function == function else None


def operand_pairs(value: Value, function: BinaryFunction) -> Iterator[tuple[Value, Value]]:
    """The operands if this function made the value: both ways round if it commutes."""
    node = value.produced_by(ops.Binary)
    if node and node.op.function == function:
        a, b = node.inputs
        yield a, b
        if function in ("add", "mul", "max", "min", "and", "or", "xor"):
            yield b, a


def with_number(value: Value, function: BinaryFunction) -> tuple[Value, Any] | None:
    """`x` and `number`, if the value is that function of them and has the shape of `x`."""
    for x, other in operand_pairs(value, function):
        if x.shape == value.shape and (number := uniform(other)) is not None:
            return x, number
    return None


def broadcast_operands(node: Node[Op]) -> tuple[Value, ...]:
    """The operands of an elementwise node that line up with its result."""
    return node.inputs[:1] if isinstance(node.op, ops.Table) else node.inputs


def reapplied(node: Node[Op], operands: Sequence[Tensor]) -> Tensor:
    """The node's operator on other leading operands, and the rest of its own."""
    builder = operands[0].builder
    inputs = (*(operand.value for operand in operands), *node.inputs[len(operands) :])
    return Tensor(builder, builder.add(node.op, *inputs))


def at_rank(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def trimmed(x: Tensor) -> Tensor:
    """A constant without the leading extents of 1 that broadcasting supplies anyway."""
    if not x.is_constant:
        return x
    start = next((axis for axis, extent in enumerate(x.shape) if extent != 1), x.rank)
    return x.reshape(*x.shape[start:])


def is_per_channel(value: Value, of: Value) -> bool:
    """Whether the value is a constant that varies only along the last axis of `of`."""
    size, channels = value.type.size, of.shape[-1]
    if not value.is_constant or len(value.shape) > len(of.shape) or not isinstance(channels, int):
        return False
    return size == 1 or size == value.shape[-1] == channels


def per_channel(value: Value, of: Value) -> Array | None:
    """Such a constant as a vector with a number for each channel."""
    if not is_per_channel(value, of) or value.constant is None:
        return None
    return np.resize(value.constant, dims.range_of(of.shape[-1])[0])


def is_approximate(value: Value) -> bool:
    """Whether the value comes from a sum of floats, whose rounding no format defines."""
    pending = [value]
    for _ in range(REACH):
        node = pending.pop().producer if pending else None
        if node is None or not node.outputs or not is_float(node.outputs[0].dtype):
            continue
        summing = isinstance(node.op, ops.Reduce) and node.op.combine == "add"
        if summing or isinstance(
            node.op, ops.Product | ops.BlockMatMul | ops.Attention | ops.Normalize | ops.Softmax
        ):
            return True
        pending += (operand for operand in node.inputs if not operand.is_constant)
    return False
