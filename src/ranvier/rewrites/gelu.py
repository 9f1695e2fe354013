"""GELU, however it is spelled, becomes its shortest form, which then fuses into one epilogue.

Exporters order and group its factors in many ways. Multiplying them out makes all of those one
polynomial, so the rule needs no list of spellings.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from ranvier import ops
from ranvier.graph.ir import Node, Value
from ranvier.graph.types import f32
from ranvier.ops.tensor import Tensor
from ranvier.rewrites.engine import Rewriter, rewrite
from ranvier.rewrites.matching import REACH, is_approximate, operand_pairs, uniform

# The coefficient for each pair of powers: of x, and of the erf or tanh.
Polynomial = dict[tuple[int, int], float]
# How many nodes each shortest form has.
_SHORTEST = {"erf": 5, "tanh": 6}


@dataclass
class _Expansion:
    """Multiplies out arithmetic on `x`, numbers, and one erf or tanh."""

    x: Value
    curve: Node[ops.Unary] | None = None
    seen: dict[Value, Polynomial | None] = field(default_factory=dict)
    divides: bool = False

    def of(self, value: Value) -> Polynomial | None:
        if value is self.x:
            return {(1, 0): 1.0}
        if value.is_constant:
            number = uniform(value)
            return None if number is None or not math.isfinite(number) else {(0, 0): number}
        if value not in self.seen and len(self.seen) < REACH:
            self.seen[value] = None
            self.seen[value] = self._computed(value)
        return self.seen.get(value)

    def _computed(self, value: Value) -> Polynomial | None:
        if (unary := value.produced_by(ops.Unary)) and unary.op.function in _SHORTEST:
            self.curve = self.curve or unary
            return {(0, 1): 1.0} if unary is self.curve else None
        node = value.produced_by(ops.Binary)
        if node is None or not (a := self.of(node.inputs[0])) or not (b := self.of(node.inputs[1])):
            return None
        match node.op.function:
            case "add":
                return {powers: a.get(powers, 0) + b.get(powers, 0) for powers in a | b}
            case "mul":
                return _product(a, b)
            case "div" if b.keys() == {(0, 0)} and b[0, 0]:
                self.divides = True
                return _product(a, {(0, 0): 1 / b[0, 0]})
        return None


def _product(a: Polynomial, b: Polynomial) -> Polynomial | None:
    result: Polynomial = defaultdict(float)
    for (i, j), left in a.items():
        for (k, m), right in b.items():
            result[i + k, j + m] += left * right
    return result if len(result) <= 2 else None


def _factors(value: Value, depth: int = 2) -> Iterator[Value]:
    for factor, _ in operand_pairs(value, "mul") if depth else ():
        if not factor.is_constant and factor.shape == value.shape:
            yield factor
            yield from _factors(factor, depth - 1)


@rewrite(ops.Binary, only=("mul",))
def fuse_gelu(graph: Rewriter, node: Node[ops.Binary]) -> Tensor | None:
    """c x (1 + erf(a x)), or c x (1 + tanh(a x + b x^3)), which is a sigmoid."""
    for factor in _factors(node.output) if node.output.dtype == f32 else ():
        expansion = _Expansion(factor)
        outer, curve = expansion.of(node.output), expansion.curve
        if not curve or not outer or outer.keys() != {(1, 0), (1, 1)} or outer[1, 0] != outer[1, 1]:
            continue
        inner, half = expansion.of(curve.inputs[0]), outer[1, 0]
        is_shorter = len(expansion.seen) > _SHORTEST[curve.op.function] or expansion.divides
        is_private = all(graph.users(v) == 1 for v in expansion.seen if v is not node.output)
        if not inner or not is_shorter or not is_private or not is_approximate(factor):
            continue
        x = graph.tensor(factor)
        if curve.op.function == "erf" and inner.keys() == {(1, 0)}:
            # Outermost, the number can join the weights of the next layer.
            return x * ((x * inner[1, 0]).unary("erf") + 1) * half
        if curve.op.function == "tanh" and inner.keys() == {(1, 0), (3, 0)}:
            gate = (x * (x * x * (2 * inner[3, 0]) + 2 * inner[1, 0])).unary("sigmoid")
            return x * gate * (2 * half)
    return None
