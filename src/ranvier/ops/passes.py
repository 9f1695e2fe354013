"""How often the subgraphs of a node run, where constants decide that."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.graph.errors import Error
from ranvier.graph.evaluate import evaluate
from ranvier.graph.ir import Graph, Node, Value
from ranvier.graph.op import Context, Op
from ranvier.graph.types import is_integer
from ranvier.ops.control import If, Scan, While

_MOST_PASSES = 10_000


class Course(NamedTuple):
    """`counters` has, by operand, the least and the largest value that the body sees."""

    passes: int
    counters: dict[int, tuple[int, int]]


def course_of(loop: While, operands: Sequence[Value]) -> Course | None:
    """Runs just the loop's counters. None if data decide its end, or that is too far off."""
    updates = [_cone(loop.body, [value]) for value in loop.body.outputs[: loop.carried]]
    known = {i for i, x in enumerate(operands) if x.is_constant and x.type.size == 1}
    known |= {i for i in range(len(updates), len(operands)) if operands[i].is_constant}
    while lost := {i for i in known if i < len(updates) and not updates[i].needs_only(known)}:
        known -= lost
    carried = sorted(i for i in known if i < len(updates))
    condition = _cone(loop.condition, loop.condition.outputs)
    if not condition.needs_only(known):
        return None
    body = _cone(loop.body, [loop.body.outputs[i] for i in carried])
    arrays: list[Any] = [operand.constant for operand in operands]
    seen: dict[int, list[int]] = {i: [] for i in carried if is_integer(operands[i].dtype)}
    try:
        for passes in range(_MOST_PASSES + 1):
            if not condition.run(arrays)[0].item():
                return Course(passes, {i: (min(v), max(v)) for i, v in seen.items() if v})
            for i, values in seen.items():
                values.append(arrays[i].item())
            for i, array in zip(carried, body.run(arrays), strict=True):
                arrays[i] = array
    except Error:
        pass  # A run will fail in the same way, and say why.
    return None


def passes_of(node: Node[Op]) -> Dim:
    """A branch runs once. A loop whose passes are not known counts as if it did."""
    if isinstance(node.op, While) and (course := course_of(node.op, node.inputs)):
        return course.passes
    return node.op.steps if isinstance(node.op, Scan) else 1


def estimate(node: Node[Op], of_plain: Callable[[Node[Op]], float]) -> float:
    """A node's cost, given that of nodes without subgraphs. Of two branches the dearer counts."""
    if not node.op.subgraphs:
        return of_plain(node)
    inside = [sum(estimate(n, of_plain) for n in graph.nodes) for graph in node.op.subgraphs]
    return max(inside) if isinstance(node.op, If) else sum(inside) * dims.typical(passes_of(node))


class _Cone(NamedTuple):
    """The part of a subgraph that computes some values, and the operands that it reads."""

    graph: Graph
    positions: list[int]
    is_closed: bool

    def needs_only(self, known: set[int]) -> bool:
        return self.is_closed and known.issuperset(self.positions)

    def run(self, operands: Sequence[Any]) -> list[Any]:
        return evaluate(self.graph, [operands[i] for i in self.positions], Context())


def _cone(whole: Graph, outputs: Sequence[Value]) -> _Cone:
    plain = tuple(node for node in whole.nodes if node.op.is_pure and not node.op.subgraphs)
    nodes = Graph((), plain, tuple(outputs)).without_dead_code().nodes
    read = {v for v in (*outputs, *(v for node in nodes for v in node.inputs)) if not v.is_constant}
    read.difference_update(value for node in nodes for value in node.outputs)
    positions = [i for i, value in enumerate(whole.inputs) if value in read]
    graph = Graph(tuple(whole.inputs[i] for i in positions), nodes, tuple(outputs))
    return _Cone(graph, positions, len(positions) == len(read) and not graph.free_symbols)
