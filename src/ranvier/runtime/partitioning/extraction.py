"""Cuts a graph into one graph per step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ranvier.devices.registry import HOSTS
from ranvier.graph.errors import DeviceError
from ranvier.graph.facts import Requirement
from ranvier.graph.ir import Graph, Node, Value
from ranvier.graph.op import Op
from ranvier.runtime import cache
from ranvier.runtime.plans.plan import Plan, Tensor


class Piece(NamedTuple):
    """A step's graph, with the positions of its inputs and outputs among the plan's tensors."""

    graph: Graph
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


def cut(
    graph: Graph, parts: Sequence[tuple[str, Sequence[int]]]
) -> tuple[list[Tensor], list[Piece]]:
    """The plan's tensors, and a piece for each part: a device's name and its nodes' positions."""
    values = [*graph.inputs, *graph.outputs]
    first_output = len(graph.inputs)
    if len(parts) == 1:
        whole = Piece(graph, tuple(range(first_output)), tuple(range(first_output, len(values))))
        return [Tensor(value.name, value.type) for value in values], [whole]

    slots = {value: slot for slot, value in reversed(list(enumerate(values)))}
    makers = {
        value: number
        for number, (_, positions) in enumerate(parts)
        for position in positions
        for value in graph.nodes[position].outputs
    }
    # An output that is an input or a constant is best copied where it lies.
    copier = max(range(len(parts)), key=lambda number: (parts[number][0] in HOSTS, number))
    writes: list[list[int]] = [[] for _ in parts]
    for slot, value in enumerate(graph.outputs, first_output):
        writes[makers.get(value, copier)].append(slot)

    reads = []
    for number, (_, positions) in enumerate(parts):
        wanted = [value for position in positions for value in graph.nodes[position].inputs]
        wanted += (values[slot] for slot in writes[number])
        foreign = [
            v for v in dict.fromkeys(wanted) if not v.is_constant and makers.get(v) != number
        ]
        for value in foreign:
            if value not in slots:
                slots[value] = len(values)
                writes[makers[value]].append(len(values))
                values.append(value)
        reads.append([slots[value] for value in foreign])

    steps = {position: number for number, (_, nodes) in enumerate(parts) for position in nodes}
    binders = {name: steps[i] for i, node in enumerate(graph.nodes) for name in node.binds}
    checks: list[list[Requirement]] = [[] for _ in parts]
    on_entry: dict[str, list[Requirement]] = {}
    for requirement in graph.requirements:
        symbols = requirement.condition.symbols
        if symbols & binders.keys():
            checks[max(binders.get(name, 0) for name in symbols)].append(requirement)
        elif symbols:
            on_entry.setdefault(min(symbols), []).append(requirement)

    pieces = []
    for (_, positions), inputs, outputs, own in zip(parts, reads, writes, checks, strict=True):
        piece = _copy(
            [values[slot] for slot in inputs],
            [graph.nodes[position] for position in positions],
            [values[slot] for slot in outputs],
        )
        # The runtime has checked these already, but a device may learn from them.
        symbols = piece.free_symbols
        known = [
            r
            for name in sorted(symbols)
            for r in on_entry.get(name, ())
            if r.condition.symbols <= symbols
        ]
        piece = replace(piece, requirements=(*known, *own))
        pieces.append(Piece(piece, tuple(inputs), tuple(outputs)))
    return [Tensor(value.name, value.type) for value in values], pieces


def cut_again(plan: Plan) -> list[Graph]:
    """The graphs that the plan's steps were prepared from."""
    graph = plan.graph
    if len(plan.steps) > 1 and outline(graph) != plan.outline:
        raise DeviceError("the model no longer lowers to the graph that was planned")
    _, pieces = cut(graph, [(step.device, step.nodes) for step in plan.steps])
    return [piece.graph for piece in pieces]


def outline(graph: Graph) -> str:
    origins = [node.origin for node in graph.nodes]
    return cache.digest(ascii((str(graph), origins)).encode())


def _copy(inputs: list[Value], nodes: list[Node[Op]], outputs: list[Value]) -> Graph:
    """A graph with values of its own, so that an input has no producer to look through."""
    copies: dict[Value, Value] = {}

    def own(values: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(
            value if value.is_constant else copies.setdefault(value, Value(value.type, value.name))
            for value in values
        )

    copied = tuple(
        Node(node.op, own(node.inputs), own(node.outputs), node.origin) for node in nodes
    )
    return Graph(own(inputs), copied, own(outputs), declared=tuple(v.shape for v in inputs))
