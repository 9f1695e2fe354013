"""Layer normalization and softmax, as exporters spell them out, become single operators."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from ranvier import ops
from ranvier.graph import dims
from ranvier.graph.ir import Node, Value
from ranvier.graph.op import Op
from ranvier.graph.types import is_float
from ranvier.ops.reduction import Combiner
from ranvier.ops.tensor import Tensor
from ranvier.rewrites.engine import Rewriter, rewrite
from ranvier.rewrites.matching import operand_pairs, unary_operand, uniform, with_number


class _Rows(NamedTuple):
    """A tensor whose axes from `start` on make one row."""

    x: Value
    start: int

    def is_same(self, other: _Rows | None) -> bool:
        if other is None or (self.start, self.x.shape) != (other.start, other.x.shape):
            return False
        return _unreshaped(self.x) is _unreshaped(other.x)

    def apply(self, graph: Rewriter, op: Op) -> Tensor:
        x = graph.tensor(self.x)
        rows = x.reshape(*x.shape[: self.start], dims.product(x.shape[self.start :]))
        return rows.apply(op).reshape(*x.shape)


class _Spread(NamedTuple):
    """`sqrt(variance(rows) + epsilon)`. Unless it `centres`, the variance is about zero."""

    rows: _Rows
    epsilon: float
    centres: bool = True

    def normalize(self, graph: Rewriter, gain: Value | None) -> Tensor:
        result = self.rows.apply(graph, ops.Normalize(self.epsilon, self.centres))
        return result if gain is None else result * graph.tensor(gain)


def _unreshaped(value: Value) -> Value:
    reshape = value.produced_by(ops.Reshape)
    return reshape.inputs[0] if reshape else value


def _reduced(value: Value, combine: Combiner) -> _Rows | None:
    node = value.produced_by(ops.Reduce)
    if node is None or node.op.combine != combine or not is_float(value.dtype):
        return None
    start = min(node.op.axes, default=len(value.shape))
    is_trailing = node.op.axes and all(extent == 1 for extent in value.shape[start:])
    return _Rows(node.inputs[0], start) if is_trailing else None


def _mean(value: Value) -> _Rows | None:
    quotient = with_number(value, "div")
    total, number = quotient or with_number(value, "mul") or (None, 0)
    rows = _reduced(total, "add") if total else None
    count = dims.product(rows.x.shape[rows.start :]) if rows else None
    if not isinstance(count, int):
        return None
    is_mean = number == count if quotient else math.isclose(number * count, 1, rel_tol=2e-7)
    return rows if is_mean else None


def _centred(value: Value) -> _Rows | None:
    """The rows, if the value is `x - mean(x)`."""
    for x, mean in operand_pairs(value, "sub"):
        if (rows := _mean(mean)) and rows.is_same(_Rows(x, rows.start)):
            return rows
    return None


def _root_of_square(value: Value) -> Value | None:
    return next((a for a, b in operand_pairs(_unreshaped(value), "mul") if a is b), None)


def _variance(value: Value) -> _Rows | None:
    if (squares := _mean(value)) and (root := _root_of_square(squares.x)):
        rows = _centred(root)
        is_alike = (squares.start, squares.x.shape) == (rows and rows.start, root.shape)
        return rows if is_alike else None
    # Flax takes the mean of the squares less the square of the mean, and holds that above zero.
    if (clamp := value.produced_by(ops.Clamp)) and clamp.op == ops.Clamp(0, math.inf):
        (value,) = clamp.inputs
    for first, second in operand_pairs(value, "sub"):
        squares, mean = _mean(first), _root_of_square(second)
        rows = _mean(mean) if mean and mean.shape == second.shape else None
        if squares and rows and (squares.start, squares.x.shape) == (rows.start, rows.x.shape):
            root = _root_of_square(squares.x)
            return rows if root and _unreshaped(root) is _unreshaped(rows.x) else None
    return None


def _spread(value: Value) -> _Spread | None:
    if (radicand := unary_operand(value, "sqrt")) is None:
        return None
    variance, epsilon = with_number(radicand, "add") or (radicand, 0.0)
    rows = _variance(variance)
    return _Spread(rows, float(epsilon)) if rows else None


def _reciprocal(value: Value) -> Value | None:
    pairs = operand_pairs(value, "div")
    return next((x for one, x in pairs if uniform(one) == 1 and x.shape == value.shape), None)


def _gained(value: Value) -> Iterator[tuple[Value, Value | None]]:
    """The ways to read the value as something times an optional gain."""
    yield value, None
    yield from operand_pairs(value, "mul")


def _factor(value: Value) -> tuple[_Spread, Value | None] | None:
    """The spread and the gain, if the value is `gain / spread`."""
    for inverse, gain in _gained(value):
        if (divisor := _reciprocal(inverse)) and (spread := _spread(divisor)):
            return spread, gain
    for gain, divisor in operand_pairs(value, "div"):
        if spread := _spread(divisor):
            return spread, gain
    return None


@rewrite(ops.Binary, only=("div", "mul"))
def fuse_centred_normalization(graph: Rewriter, node: Node[ops.Binary]) -> Tensor | None:
    """(x - mean) / spread, or (x - mean) * (gain / spread), as PyTorch and Flax have it."""
    for top, bottom in operand_pairs(node.output, "div"):
        if spread := _spread(bottom):
            for centred, gain in _gained(top):
                if spread.rows.is_same(_centred(centred)):
                    return spread.normalize(graph, gain)
    for centred, factor in operand_pairs(node.output, "mul"):
        if (rows := _centred(centred)) and (found := _factor(factor)):
            spread, gain = found
            return spread.normalize(graph, gain) if spread.rows.is_same(rows) else None
    return None


def _root_mean_square(value: Value | None) -> _Spread | None:
    if value is None or (radicand := unary_operand(value, "sqrt")) is None:
        return None
    power, epsilon = with_number(radicand, "add") or (radicand, 0.0)
    squares = _mean(power)
    root = _root_of_square(squares.x) if squares else None
    if squares is None or root is None or root.shape != squares.x.shape:
        return None
    return _Spread(_Rows(root, squares.start), float(epsilon), centres=False)


@rewrite(ops.Binary, only=("div", "mul"))
def fuse_root_mean_square(graph: Rewriter, node: Node[ops.Binary]) -> Tensor | None:
    """x / sqrt(mean(x * x) + epsilon), or x times the inverse of that root."""
    quotients: list[tuple[Value, Value | None]] = list(operand_pairs(node.output, "div"))
    quotients += ((a, _reciprocal(b)) for a, b in operand_pairs(node.output, "mul"))
    for top, bottom in quotients:
        if spread := _root_mean_square(bottom):
            for x, gain in _gained(top):
                if spread.rows.is_same(_Rows(x, spread.rows.start)):
                    return spread.normalize(graph, gain)
    return None


@rewrite(ops.Binary, only=("add", "sub"))
def fuse_distributed_normalization(graph: Rewriter, node: Node[ops.Binary]) -> Tensor | None:
    """x * factor + (offset - mean * factor), as Keras has it."""
    for scaled, scaled_mean, offset in _differences(node.output):
        for x, factor in operand_pairs(scaled, "mul"):
            means = (mean for mean, other in operand_pairs(scaled_mean, "mul") if other is factor)
            rows = next(map(_mean, means), None)
            if rows and rows.is_same(_Rows(x, rows.start)) and (found := _factor(factor)):
                spread, gain = found
                if spread.rows.is_same(rows):
                    result = spread.normalize(graph, gain)
                    return result if offset is None else result + graph.tensor(offset)
    return None


def _differences(value: Value) -> Iterator[tuple[Value, Value, Value | None]]:
    """The ways to read the value as `a - b` plus an optional offset."""
    for a, b in operand_pairs(value, "sub"):
        yield a, b, None
    for a, rest in operand_pairs(value, "add"):
        for offset, b in operand_pairs(rest, "sub"):
            yield a, b, offset
        if negated := unary_operand(rest, "neg"):
            yield a, negated, None


@rewrite(ops.Binary, only=("div", "mul"))
def fuse_softmax(graph: Rewriter, node: Node[ops.Binary]) -> Tensor | None:
    """exp(x) / sum(exp(x)), or exp(x) * (1 / sum(exp(x)))."""
    quotients: list[tuple[Value, Value | None]] = list(operand_pairs(node.output, "div"))
    quotients += ((a, _reciprocal(b)) for a, b in operand_pairs(node.output, "mul"))
    for powers, total in quotients:
        rows = total and _reduced(total, "add")
        if rows and rows.x is powers and (x := unary_operand(_unreshaped(powers), "exp")):
            logits = graph.tensor(x).reshape(*powers.shape)
            return _Rows(logits.value, rows.start).apply(graph, ops.Softmax())
    return None


@rewrite(ops.Softmax)
def drop_softmax_shift(graph: Rewriter, node: Node[ops.Softmax]) -> Value | None:
    """Softmax subtracts the largest of each row by itself."""
    for x, largest in operand_pairs(node.inputs[0], "sub"):
        if _Rows(x, len(x.shape) - 1).is_same(_reduced(largest, "max")):
            return graph.add(node.op, x)
    return None
