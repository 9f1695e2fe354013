"""Groups a graph's nodes into the units that partitioning moves about."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ranvier.graph.ir import Graph, Value


class Unit(NamedTuple):
    """Nodes, by position, that stay on one device, and the units that must run before them."""

    nodes: list[int]
    after: set[int]


def units_of(graph: Graph) -> list[Unit]:
    """One unit for each origin, in an order in which they can run.

    Rewrites can leave origins that each need the other. Those share a unit.
    """
    numbers: dict[object, int] = {}
    groups = [
        numbers.setdefault(node.origin if node.origin.position >= 0 else node, len(numbers))
        for node in graph.nodes
    ]
    needs: list[set[int]] = [set() for _ in numbers]
    for position, earlier in _dependencies(graph):
        needs[groups[position]].add(groups[earlier])

    cycles = _strong_components(needs)
    unit_of = {group: number for number, cycle in enumerate(cycles) for group in cycle}
    units = [
        Unit([], {unit_of[other] for group in cycle for other in needs[group]} - {number})
        for number, cycle in enumerate(cycles)
    ]
    for position, group in enumerate(groups):
        units[unit_of[group]].nodes.append(position)
    return units


def _dependencies(graph: Graph) -> Iterator[tuple[int, int]]:
    """Each node's position, with that of a node whose tensor or symbol it reads."""
    makers: dict[Value, int] = {}
    binders: dict[str, int] = {}
    for position, node in enumerate(graph.nodes):
        yield from ((position, makers[value]) for value in node.inputs if value in makers)
        if binders:
            yield from ((position, binders[name]) for name in node.symbols & binders.keys())
        makers.update(dict.fromkeys(node.outputs, position))
        if node.op.binds:
            binders.update(dict.fromkeys(node.binds, position))


def _strong_components(edges: Sequence[set[int]]) -> list[list[int]]:
    """Tarjan's algorithm without recursion. A component comes after those that it points to."""
    finished = len(edges)
    lowest: dict[int, int] = {}
    stack: list[int] = []
    components = []

    def enter(vertex: int) -> tuple[int, int, Iterator[int]]:
        lowest[vertex] = len(stack)
        stack.append(vertex)
        return vertex, lowest[vertex], iter(edges[vertex])

    for root in range(len(edges)):
        path = [] if root in lowest else [enter(root)]
        while path:
            vertex, depth, targets = path[-1]
            unseen = next((target for target in targets if target not in lowest), None)
            if unseen is not None:
                path.append(enter(unseen))
                continue
            path.pop()
            lowest[vertex] = min([depth, *(lowest[target] for target in edges[vertex])])
            if lowest[vertex] == depth:
                components.append(stack[depth:])
                lowest.update(dict.fromkeys(stack[depth:], finished))
                del stack[depth:]
    return components
