"""Finds a product together with its bias, rescaling and activation."""

from __future__ import annotations

from typing import NamedTuple

from ranvier import ops
from ranvier.graph.dims import typical
from ranvier.graph.ir import Node, Value
from ranvier.graph.op import Op
from ranvier.ops.tensor import Tensor
from ranvier.rewrites.engine import Rewriter
from ranvier.rewrites.matching import REACH, broadcast_operands, is_per_channel

# Weights that several products share are copied for one of them only up to this many elements.
_LARGEST_COPIED_WEIGHTS = 1 << 14


class Layer(NamedTuple):
    """A product, and the elementwise nodes after it that add only per-channel constants."""

    product: Node[ops.Product]
    epilogue: tuple[Node[Op], ...]

    @property
    def output(self) -> Value:
        return (self.product, *self.epilogue)[-1].output

    def finish(self, sums: Tensor) -> Tensor:
        """The same epilogue on other sums of the same rank and channels."""
        for node in self.epilogue:
            operands = (sums.value if not v.is_constant else v for v in node.inputs)
            with sums.builder.at(node.origin):
                sums = Tensor(sums.builder, sums.builder.add(node.op, *operands))
        return sums


def epilogue_operand(node: Node[Op]) -> Value | None:
    """The only operand of an elementwise node that is not a per-channel constant."""
    variables = [value for value in node.inputs if not value.is_constant]
    if not isinstance(node.op, ops.Elementwise) or len(variables) != 1:
        return None
    (x,), operands = variables, broadcast_operands(node)
    if not x.shape or x not in operands:
        return None
    return x if all(v is x or is_per_channel(v, x) for v in operands) else None


def layer_ending_in(graph: Rewriter, value: Value) -> Layer | None:
    """The layer that makes the value, if nothing else reads the steps on the way."""
    epilogue: list[Node[Op]] = []
    while value.producer and len(epilogue) < REACH:
        if product := value.produced_by(ops.Product):
            return Layer(product, tuple(reversed(epilogue)))
        operand = epilogue_operand(value.producer)
        if operand is None or graph.users(operand) > 1:
            break
        epilogue.append(value.producer)
        value = operand
    return None


def private_layer(graph: Rewriter, value: Value) -> Layer | None:
    return layer_ending_in(graph, value) if graph.users(value) == 1 else None


def may_copy(graph: Rewriter, weights: Value) -> bool:
    """Whether a rule may replace these constant weights by an altered copy."""
    return graph.users(weights) == 1 or typical(weights.type.size) <= _LARGEST_COPIED_WEIGHTS


def channel_axes(product: Node[ops.Product]) -> tuple[int, ...]:
    """The axes of the weights that make the last axis of the result."""
    rank = len(product.inputs[1].shape)
    if isinstance(product.op, ops.DepthwiseConv2d):
        return 2, 3
    return (0,) if isinstance(product.op, ops.Conv2d) else (rank - 1,)
