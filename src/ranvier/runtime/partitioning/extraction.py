"""Makes a graph of its own for each step."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ranvier.graph.facts import Requirement
from ranvier.graph.ir import Graph, Node, Value
from ranvier.graph.op import Op

# Of the requirements on each symbol, how many every step is told of. All would take quadratic time.
_MOST_REPEATED = 64


class Piece(NamedTuple):
    """A step's graph, with the positions of its inputs and outputs among the plan's tensors."""

    graph: Graph
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


def extract(
    graph: Graph, parts: Sequence[tuple[bool, Sequence[int]]]
) -> tuple[list[Value], list[Piece]]:
    """The plan's tensors, and a piece for each part: whether it is on the host, and its nodes."""
    values = [*graph.inputs, *graph.outputs]
    first_output = len(graph.inputs)
    if len(parts) == 1:
        whole = Piece(graph, tuple(range(first_output)), tuple(range(first_output, len(values))))
        return values, [whole]

    slots = {value: slot for slot, value in reversed(list(enumerate(values)))}
    makers = {
        value: number
        for number, (_, positions) in enumerate(parts)
        for position in positions
        for value in graph.nodes[position].outputs
    }
    # An output that is an input or a constant is best copied where it lies.
    copier = max(range(len(parts)), key=lambda number: (parts[number][0], number))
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

    graphs = [
        _copy(
            [values[slot] for slot in inputs],
            [graph.nodes[position] for position in positions],
            [values[slot] for slot in outputs],
        )
        for (_, positions), inputs, outputs in zip(parts, reads, writes, strict=True)
    ]
    graphs = _with_requirements(graphs, graph.requirements)
    return values, list(map(Piece, graphs, map(tuple, reads), map(tuple, writes)))


def _with_requirements(steps: list[Graph], requirements: Sequence[Requirement]) -> list[Graph]:
    """One on a size from data goes to the step that binds the last of its symbols."""
    binders = {
        name: number
        for number, step in enumerate(steps)
        for node in step.nodes
        for name in node.binds
    }
    checks: list[list[Requirement]] = [[] for _ in steps]
    on_entry: dict[str, list[Requirement]] = {}
    for requirement in requirements:
        symbols = requirement.condition.symbols
        if symbols & binders.keys():
            checks[max(binders.get(name, 0) for name in symbols)].append(requirement)
        elif symbols:
            on_entry.setdefault(min(symbols), []).append(requirement)

    def known(symbols: frozenset[str]) -> Iterator[Requirement]:
        """The runtime has checked these already, but a device may learn from them."""
        for name in sorted(symbols):
            for requirement in on_entry.get(name, [])[:_MOST_REPEATED]:
                if requirement.condition.symbols <= symbols:
                    yield requirement

    return [
        replace(step, requirements=(*known(step.free_symbols), *own))
        for step, own in zip(steps, checks, strict=True)
    ]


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
