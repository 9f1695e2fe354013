"""Where a run's time goes, set against what this machine can do."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Sequence
from statistics import median
from typing import Any, NamedTuple

from ranvier.devices.protocol import Sample
from ranvier.graph.origin import Origin
from ranvier.model import internals
from ranvier.runtime.execution import Execution
from ranvier.tools import units
from ranvier.tools.measuring import machine
from ranvier.tools.operators import Operator, operators, shapes_of
from ranvier.tools.subject import Subject

SECONDS = "seconds"
_MOST_ROUNDS = 1000


class Row(NamedTuple):
    """What one run spends on an operator, or on several that were fused.

    `share` is of all rows in the same unit. `floor_seconds` is the least that the processor's
    peak allows, and `bound` says whether arithmetic or memory sets it.
    """

    positions: list[int]
    title: str
    device: str
    kernels: list[str]
    cost: float
    unit: str
    share: float
    multiply_accumulates: int
    bytes_moved: int
    floor_seconds: float | None
    bound: str | None


class Profile(NamedTuple):
    """`rows` are in the order in which they run. `seconds` is the median of a whole run."""

    model: str
    processor: str
    threads: int
    roofline: machine.Roofline
    runs: int
    seconds: float
    rows: list[Row]
    operators: list[Operator]

    @property
    def summary(self) -> str:
        took = (
            f"a run takes {units.seconds(self.seconds)} on {units.several(self.threads, 'thread')}"
        )
        is_emulated = any(row.unit != SECONDS for row in self.rows)
        return took + " under emulation, which says nothing of real hardware" * is_emulated


class _Key(NamedTuple):
    device: str
    unit: str
    origins: tuple[Origin, ...]


def profile(subject: Subject, seconds: float) -> Profile:
    inputs = subject.arrays()
    compiled = internals.profiled(subject.compile())
    execution = compiled.execution()
    for position, array in enumerate(inputs):
        execution.set_input(position, array)
    runs, whole, costs = _measure(execution, seconds)
    listed, roofline = operators(subject.model, shapes_of(inputs)), machine.roofline()
    integer = {operator.position for operator in listed if operator.integer_products}
    totals: dict[str, float] = defaultdict(float)
    for key, cost in costs.items():
        totals[key.unit] += cost
    rows = []
    for key, samples in _grouped(execution).items():
        positions = sorted({o.position for o in key.origins if o.position >= 0 and not o.subgraph})
        row = Row(
            positions=positions,
            title=_title(key.origins),
            device=key.device,
            kernels=[sample.kernel for sample in samples],
            cost=costs[key],
            unit=key.unit,
            share=costs[key] and costs[key] / totals[key.unit],
            multiply_accumulates=sum(s.multiply_accumulates * s.executions for s in samples)
            // runs,
            bytes_moved=sum(s.bytes_moved * s.executions for s in samples) // runs,
            floor_seconds=None,
            bound=None,
        )
        peak = roofline.float_macs if integer.isdisjoint(positions) else roofline.int8_macs
        rows.append(_with_floor(row, peak * compiled.threads, roofline.memory_bytes))
    name, threads = subject.model.name, compiled.threads
    return Profile(name, machine.processor(), threads, roofline, runs, whole, rows, listed)


def _measure(execution: Execution, seconds: float) -> tuple[int, float, dict[_Key, float]]:
    """The number of runs, and the median cost of a whole run and of each of its parts.

    Devices keep only totals, so those are read after each short round. A mean would blame
    whichever operator was running when the system took the core away.
    """

    def totals() -> dict[_Key, float]:
        return {key: sum(s.cost for s in found) for key, found in _grouped(execution).items()}

    execution.compute()  # The first run touches every page, and is not timed.
    runs, before, end = 1, totals(), time.perf_counter() + seconds
    wholes: list[float] = []
    parts: dict[_Key, list[float]] = defaultdict(list)
    while not wholes or time.perf_counter() < end:
        count, started = 0, time.perf_counter()
        while not count or time.perf_counter() - started < seconds / _MOST_ROUNDS:
            execution.compute()
            count += 1
        wholes.append((time.perf_counter() - started) / count)
        after = totals()
        for key, total in after.items():
            parts[key].append((total - before.get(key, 0)) / count)
        runs, before = runs + count, after
    return runs, median(wholes), {key: median(costs) for key, costs in parts.items()}


def _grouped(execution: Execution) -> dict[_Key, list[Sample]]:
    groups: dict[_Key, list[Sample]] = defaultdict(list)
    for device, sample in internals.samples(execution):
        groups[_Key(device, sample.unit, sample.origins)].append(sample)
    return groups


def _title(origins: Sequence[Origin]) -> str:
    titles = (
        f"{o.subgraph}{':' * bool(o.subgraph)}{o.position} {o.operator}"
        for o in sorted(set(origins), key=lambda o: (o.subgraph, o.position))
        if o.position >= 0
    )
    return " + ".join(titles) or "inputs and outputs"


def _with_floor(row: Row, peak: float, bandwidth: float) -> Row:
    arithmetic, memory = row.multiply_accumulates / peak, row.bytes_moved / bandwidth
    if row.unit != SECONDS or not max(arithmetic, memory):
        return row
    bound = "arithmetic" if arithmetic >= memory else "memory"
    return row._replace(floor_seconds=max(arithmetic, memory), bound=bound)


def trace(report: Profile) -> dict[str, Any]:
    """The median run in Chrome's trace format, with a track for each device.

    What an emulated device counts is not time, so its rows are instants that carry the count.
    """
    devices = list(dict.fromkeys(row.device for row in report.rows))
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "process_name", "pid": 1, "args": {"name": report.model}}
    ]
    events += (
        {"ph": "M", "name": "thread_name", "pid": 1, "tid": track, "args": {"name": device}}
        for track, device in enumerate(devices, 1)
    )
    now = 0.0
    for row in report.rows:
        event = {"name": row.title, "cat": row.device, "ts": now, "args": row._asdict()}
        event |= {"pid": 1, "tid": devices.index(row.device) + 1}
        if row.unit == SECONDS:
            # Whole nanoseconds, or rounding would make neighbours overlap.
            microseconds = round(row.cost * 1e6, 3)
            events.append({**event, "ph": "X", "dur": microseconds})
            now = round(now + microseconds, 3)
        else:
            events.append({**event, "ph": "i", "s": "t"})
    return {"traceEvents": events, "displayTimeUnit": "ms"}
