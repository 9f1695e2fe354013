"""Where a run's time goes, set against what this machine can do."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from ranvier.devices.protocol import Sample
from ranvier.graph.origin import Origin
from ranvier.tools import machine
from ranvier.tools.operators import Operator, operators, shapes_of
from ranvier.tools.subject import Subject

SECONDS = "seconds"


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
    """`rows` are in the order in which they run. `seconds` is the mean of a whole run."""

    model: str
    processor: str
    threads: int
    roofline: machine.Roofline
    runs: int
    seconds: float
    rows: list[Row]
    operators: list[Operator]


def profile(subject: Subject, seconds: float) -> Profile:
    inputs = subject.arrays()
    compiled = subject.compile().profiled()
    # The first run, which touches every page, gets an execution and counters of its own.
    compiled.run(*inputs)
    execution = compiled.execution()
    for position, array in enumerate(inputs):
        execution.set_input(position, array)
    runs, started = 0, time.perf_counter()
    while not runs or time.perf_counter() - started < seconds:
        execution.compute()
        runs += 1
    mean = (time.perf_counter() - started) / runs
    listed = operators(subject.model, shapes_of(inputs))
    roofline = machine.roofline()
    groups: dict[tuple[str, str, tuple[Origin, ...]], list[Sample]] = {}
    totals: dict[str, float] = {}
    for device, sample in execution.samples():
        groups.setdefault((device, sample.unit, sample.origins), []).append(sample)
        totals[sample.unit] = totals.get(sample.unit, 0) + sample.cost
    integer = {operator.position for operator in listed if operator.integer_products}
    rows = []
    for (device, unit, origins), samples in groups.items():
        cost = sum(sample.cost for sample in samples)
        positions = sorted({o.position for o in origins if o.position >= 0 and not o.subgraph})
        row = Row(
            positions=positions,
            title=_title(origins),
            device=device,
            kernels=[sample.kernel for sample in samples],
            cost=cost / runs,
            unit=unit,
            share=cost / totals[unit] if cost else 0.0,
            multiply_accumulates=sum(s.multiply_accumulates * s.executions for s in samples)
            // runs,
            bytes_moved=sum(s.bytes_moved * s.executions for s in samples) // runs,
            floor_seconds=None,
            bound=None,
        )
        peak = roofline.float_macs if integer.isdisjoint(positions) else roofline.int8_macs
        rows.append(_with_floor(row, peak * compiled.threads, roofline.memory_bytes))
    name, threads = subject.model.name, compiled.threads
    return Profile(name, machine.processor(), threads, roofline, runs, mean, rows, listed)


def _title(origins: Sequence[Origin]) -> str:
    titles = (
        f"{o.subgraph}{':' * bool(o.subgraph)}{o.position} {o.operator}"
        for o in dict.fromkeys(origins)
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
    """The mean run in Chrome's trace format, with a track for each device.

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
