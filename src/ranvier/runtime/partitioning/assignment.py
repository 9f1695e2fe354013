"""Decides which device runs each operator, and in which steps.

Devices choose in order of preference. One that accepts everything gets everything. Otherwise it
takes the operators that minimise estimated time, counting each tensor that has to cross.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ranvier.devices.protocol import Device, Refusal, is_host, is_last_resort
from ranvier.graph import dims
from ranvier.graph.errors import DeviceError, UnsupportedError
from ranvier.graph.interruptions import is_interruption
from ranvier.graph.ir import Graph, Value
from ranvier.graph.origin import Origin
from ranvier.runtime.partitioning.mincut import worth_taking
from ranvier.runtime.partitioning.units import Unit, units_of

# A later device counts as at least this much slower, or an order of preference would mean nothing.
_PREFERENCE = 2.0
_LONGEST_SECONDS = 1e9
_CALLER = -1
_NOT_WORTH_IT = Refusal(
    needs="enough work in one stretch to pay for moving its tensors",
    found="too little between operators that run elsewhere",
    remedy="remove what the device refuses round this operator",
)

Refusals = dict[str, Refusal]


class Part(NamedTuple):
    """The nodes of one step, by position, and their estimated time."""

    device: Device
    nodes: tuple[int, ...]
    seconds: float


class Partition(NamedTuple):
    parts: list[Part]
    refusals: dict[Origin, Refusals]
    # False if a device failed to judge a node, which it may do next time.
    is_settled: bool


def partition(
    graph: Graph, devices: Sequence[Device], excluded: Mapping[str, Refusal]
) -> Partition:
    """Parts in the order in which they run. An excluded device refuses everything."""
    units = units_of(graph)
    verdicts = _Verdicts(graph, units, excluded)
    homes: dict[int, Device] = {}
    for rank, device in enumerate(devices):
        waiting = [number for number in range(len(units)) if number not in homes]
        accepted = [number for number in waiting if verdicts.seconds(number, device) is not None]
        taken = set(accepted)
        if accepted and len(accepted) < len(units):
            taken = _worthwhile(graph, units, verdicts, accepted, devices[rank:])
        homes.update(dict.fromkeys(taken, device))
        for number in set(accepted) - taken:
            verdicts.refusals[number][device.name] = _NOT_WORTH_IT

    refusals = {}
    for number, unit in enumerate(units):
        passed = devices[: devices.index(homes[number])] if number in homes else devices
        found = {device.name: verdicts.refusals[number][device.name] for device in passed}
        for position in unit.nodes if found else ():
            refusals.update(dict.fromkeys(origins_of(graph, [position]), found))
    if len(homes) < len(units):
        homeless = (unit.nodes[0] for number, unit in enumerate(units) if number not in homes)
        raise _unsupported([graph.nodes[position].origin for position in homeless], refusals)

    parts = []
    for numbers in _fewest_steps(units, homes):
        device = homes[numbers[0]]
        nodes = sorted(position for number in numbers for position in units[number].nodes)
        seconds = sum(verdicts.seconds(number, device) or 0.0 for number in numbers)
        parts.append(Part(device, tuple(nodes), seconds))
    # With no nodes there are still outputs to fill.
    idle = next((device for device in devices if device.name not in excluded), devices[-1])
    return Partition(parts or [Part(idle, (), 0.0)], refusals, verdicts.is_settled)


def origins_of(graph: Graph, positions: Sequence[int]) -> tuple[Origin, ...]:
    """The operators behind these nodes, those inside their branches and loops included."""
    found: dict[Origin, None] = {}
    for position in positions:
        node = graph.nodes[position]
        found[node.origin] = None
        for subgraph in node.op.subgraphs:
            found.update(dict.fromkeys(inner.origin for inner in subgraph.walk()))
    return tuple(found)


class _Verdicts:
    """What devices say of units. Each is asked once, and only if its answer matters."""

    def __init__(self, graph: Graph, units: list[Unit], excluded: Mapping[str, Refusal]) -> None:
        self._graph, self._units, self._excluded = graph, units, excluded
        self._seconds: list[dict[str, float]] = [{} for _ in units]
        self.refusals: list[Refusals] = [{} for _ in units]
        self.is_settled = True

    def seconds(self, number: int, device: Device) -> float | None:
        seconds, refusals = self._seconds[number], self.refusals[number]
        if device.name not in seconds and device.name not in refusals:
            verdict = self._excluded.get(device.name) or self._ask(self._units[number], device)
            if isinstance(verdict, Refusal):
                refusals[device.name] = verdict
            else:
                seconds[device.name] = verdict
        return seconds.get(device.name)

    def _ask(self, unit: Unit, device: Device) -> Refusal | float:
        total = 0.0
        try:
            for position in unit.nodes:
                verdict = device.assess(self._graph.nodes[position])
                if isinstance(verdict, Refusal):
                    return verdict
                if not verdict >= 0:
                    raise ValueError(f"a cost of {verdict}")
                total += verdict
        except Exception as error:
            if is_host(device) or is_interruption(error):
                raise
            self.is_settled = False
            if isinstance(error, DeviceError):
                return Refusal("to judge the operator", error.cause, error.remedy)
            return Refusal("to judge the operator", f"{type(error).__name__}: {error}")
        return min(total, _LONGEST_SECONDS)


def _worthwhile(
    graph: Graph,
    units: list[Unit],
    verdicts: _Verdicts,
    accepted: list[int],
    devices: Sequence[Device],
) -> set[int]:
    """Those of the accepted units that the first device should not leave to the others."""
    device, *others = devices
    rivals = [other for other in others if not is_last_resort(other)]
    if not rivals:
        return set(accepted)
    gains, unrivalled = {}, set()
    for number in accepted:
        own = verdicts.seconds(number, device) or 0.0
        answers = (verdicts.seconds(number, rival) for rival in rivals)
        theirs = next((seconds for seconds in answers if seconds is not None), None)
        if theirs is None:
            unrivalled.add(number)
            theirs = _LONGEST_SECONDS
        gains[number] = _picoseconds(max(theirs, _PREFERENCE * own) - own) + 1
    crossings = (
        (touching, _transfer_picoseconds(device, value))
        for value, touching in _shared_tensors(graph, units)
    )
    return worth_taking(gains, crossings) | unrivalled


def _transfer_picoseconds(device: Device, value: Value) -> int:
    nbytes = dims.typical(value.type.nbytes)
    try:
        return _picoseconds(device.transfer_seconds(nbytes))
    except Exception as error:
        if is_interruption(error):
            raise
        cause = f"it could not price a transfer: {type(error).__name__}: {error}"
        remedy = "leave the device out, or tell its makers"
        raise DeviceError(cause, where=f"device {device.name!r}", remedy=remedy) from error


def _shared_tensors(graph: Graph, units: list[Unit]) -> Iterator[tuple[Value, set[int]]]:
    """Each tensor that more than one unit touches, or that one and the caller do."""
    touching = {value: {_CALLER} for value in graph.inputs + graph.outputs}
    for number, unit in enumerate(units):
        for position in unit.nodes:
            node = graph.nodes[position]
            for value in node.inputs + node.outputs:
                if not value.is_constant:
                    touching.setdefault(value, set()).add(number)
    return ((value, numbers) for value, numbers in touching.items() if len(numbers) > 1)


def _picoseconds(seconds: float) -> int:
    return round(min(seconds, _LONGEST_SECONDS) * 1e12)


def _fewest_steps(units: list[Unit], homes: Mapping[int, Device]) -> list[list[int]]:
    names = [homes[number].name for number in range(len(units))]
    firsts = dict.fromkeys(name for name, unit in zip(names, units, strict=True) if not unit.after)
    return min((_steps(units, names, first) for first in firsts), key=len, default=[])


def _steps(units: list[Unit], devices: list[str], device: str) -> list[list[int]]:
    """Each step stays on its device while anything there is ready, which also makes it convex."""
    waits = [len(unit.after) for unit in units]
    followers: list[list[int]] = [[] for _ in units]
    ready: dict[str, list[int]] = {}
    for number, unit in enumerate(units):
        for earlier in unit.after:
            followers[earlier].append(number)
        if not unit.after:
            ready.setdefault(devices[number], []).append(number)
    steps = []
    while ready:
        for number in ready[device]:
            for follower in followers[number]:
                waits[follower] -= 1
                if not waits[follower]:
                    ready.setdefault(devices[follower], []).append(follower)
        steps.append(ready.pop(device))
        device = next(iter(ready), device)
    return steps


def _unsupported(origins: list[Origin], refusals: Mapping[Origin, Refusals]) -> UnsupportedError:
    lines = [
        f"{origin}: {device} needs {refusal.needs}, but found {refusal.found}"
        + (f" ({refusal.remedy})" if refusal.remedy else "")
        for origin in origins
        for device, refusal in refusals[origin].items()
    ]
    return UnsupportedError(
        "\n    ".join([f"no named device takes {len(origins)} of the operators:", *lines]),
        where=origins[0].model,
        remedy="name more devices, or allow fallback",
    )
