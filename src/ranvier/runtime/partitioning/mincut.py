"""Chooses the items worth taking, when each gains something but splitting a group costs.

This is a minimum cut. Each item's gain is a supply of flow, the items that cannot be taken are a
sink, and an item is worth taking exactly when no more flow can get from it to the sink.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

_SINK = 0
_UNBOUNDED = 1 << 200
# Real graphs settle in a few sweeps. The cap keeps time linear, at worst for a dearer cut.
_MOST_SWEEPS = 48


def worth_taking(gains: Mapping[int, int], groups: Iterable[tuple[set[int], int]]) -> set[int]:
    """The items that maximise their gains, less the cost of each group that is taken in part.

    Members of a group that have no gain cannot be taken.
    """
    vertices = {item: vertex for vertex, item in enumerate(gains, 1)}
    excess = [0, *gains.values()]
    room: list[dict[int, int]] = [{} for _ in excess]

    def connect(a: int, b: int, forwards: int, backwards: int) -> None:
        room[a][b] = room[a].get(b, 0) + forwards
        room[b][a] = room[b].get(a, 0) + backwards

    for items, cost in groups:
        members = sorted({vertices.get(item, _SINK) for item in items})
        if len(members) == 2:
            connect(members[0], members[1], cost, cost)
        elif len(members) > 2:
            # All flow between the members goes through one pipe, so the cost is paid once.
            inlet, outlet = len(room), len(room) + 1
            room += {}, {}
            excess += 0, 0
            connect(inlet, outlet, cost, 0)
            for member in members:
                connect(member, inlet, _UNBOUNDED, 0)
                connect(outlet, member, _UNBOUNDED, 0)

    distances = _distances(room)
    for _ in range(_MOST_SWEEPS):
        if not any(excess[vertex] for vertex in distances if vertex != _SINK):
            break
        _sweep(room, excess, distances)
        distances = _distances(room)
    return {item for item, vertex in vertices.items() if vertex not in distances}


def _distances(room: list[dict[int, int]]) -> dict[int, int]:
    """How far from the sink each vertex that can still reach it is, nearest first."""
    distances, queue = {_SINK: 0}, [_SINK]
    for vertex in queue:
        for other in room[vertex]:
            if other not in distances and room[other][vertex]:
                distances[other] = distances[vertex] + 1
                queue.append(other)
    return distances


def _sweep(room: list[dict[int, int]], excess: list[int], distances: dict[int, int]) -> None:
    """Push flow towards the sink, starting furthest away so that it gathers as it goes."""
    for vertex, distance in reversed(distances.items()):
        for other, capacity in room[vertex].items():
            if not excess[vertex]:
                break
            if capacity and distances.get(other) == distance - 1:
                amount = min(capacity, excess[vertex])
                room[vertex][other] -= amount
                room[other][vertex] += amount
                excess[vertex] -= amount
                excess[other] += amount
