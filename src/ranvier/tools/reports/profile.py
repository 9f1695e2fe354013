"""Where a run's time goes, set against what this machine can do."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Sequence
from statistics import median
from typing import Any, NamedTuple

from ranvier.devices import registry
from ranvier.devices.protocol import Sample
from ranvier.graph.origin import Origin
from ranvier.model import internals
from ranvier.runtime.execution import Execution
from ranvier.runtime.plans.plan import Step
from ranvier.tools import notices, units
from ranvier.tools.measuring import machine
from ranvier.tools.measuring.timing import turn
from ranvier.tools.operators import Operator, main_positions, operators, shapes_of
from ranvier.tools.subject import Subject

SECONDS = "seconds"
_MOST_ROUNDS = 1000
_MOST_UNSEEN_RUNS = 1000
# Of the time, for runs without the probes, which can slow a loop of small kernels severalfold.
_PLAIN_SHARE = 0.25


class Row(NamedTuple):
    """What one run spends on an operator, or on several that were fused.

    `positions` are those of the main graph's operators, and `inside` those of the ones in whose
    branch, loop or call the row lies. `share` is of all rows in the same unit. `floor_seconds` is
    the least that the processor's peak allows, and `bound` says whether arithmetic or memory
    sets it.
    """

    positions: list[int]
    inside: list[int]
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
    """`rows` are in the order in which they run. `seconds` is the median of a whole run, with
    no clock read between its kernels."""

    model: str
    processor: str
    threads: int
    input_shapes: list[tuple[int, ...]]
    roofline: machine.Roofline
    runs: int
    seconds: float
    rows: list[Row]
    operators: list[Operator]
    assumptions: list[str]

    @property
    def summary(self) -> str:
        threads = units.several(self.threads, "thread")
        text = f"a run takes {units.seconds(self.seconds)} on {threads}"
        if any(row.device == "gpu" for row in self.rows):
            if not registry.has_real_gpu():
                text += " with a software adapter, which says nothing of a GPU"
        elif any(row.unit != SECONDS for row in self.rows):
            text += " under emulation, which says nothing of real hardware"
        return text


class _Key(NamedTuple):
    device: str
    unit: str
    origins: tuple[Origin, ...]


class _Meter:
    """Runs a model and keeps its samples. A step whose device has none is timed as a whole."""

    def __init__(self, execution: Execution, steps: Sequence[Step]) -> None:
        self._execution, self._steps = execution, steps
        self._step_numbers = {
            (step.device, origin): number
            for number, step in enumerate(steps)
            for origin in step.origins
        }
        self._wholes: dict[int, Sample] | None = None

    def run(self) -> None:
        self._execution.compute()
        if self._wholes is None:
            sampled = {device for device, _ in internals.samples(self._execution)}
            self._wholes = {
                number: Sample("the whole step", tuple(step.origins), 0, 0.0)
                for number, step in enumerate(self._steps)
                if step.device not in sampled
            }
        # A run that fell back has other steps than those of the plan.
        if self._wholes and not self._execution.fallbacks:
            timings = self._execution.timing.steps
            for number, whole in self._wholes.items():
                cost = whole.cost + timings[number].driver
                self._wholes[number] = whole._replace(executions=whole.executions + 1, cost=cost)

    def samples(self) -> dict[_Key, list[Sample]]:
        """Those of all runs so far, in the order in which they run."""
        numbered, number = [], 0
        for device, sample in internals.samples(self._execution):
            known = (self._step_numbers.get((device, origin)) for origin in sample.origins)
            number = next((n for n in known if n is not None), number)
            numbered.append((number, device, sample))
        wholes = (self._wholes or {}).items()
        numbered += ((n, self._steps[n].device, whole) for n, whole in wholes if whole.executions)
        groups: dict[_Key, list[Sample]] = defaultdict(list)
        for _, device, sample in sorted(numbered, key=lambda found: found[0]):
            groups[_Key(device, sample.unit, sample.origins)].append(sample)
        return groups


def profile(subject: Subject, seconds: float) -> Profile:
    inputs = subject.arrays()
    compiled = subject.compile()
    with notices.compiling(subject.model.name):
        plain, probed = compiled.execution(), internals.profiled(compiled).execution()
    for position, array in enumerate(inputs):
        plain.set_input(position, array)
        probed.set_input(position, array)
    meter = _Meter(probed, internals.plan(compiled, inputs).steps)
    runs, costs = _measure(meter, seconds * (1 - _PLAIN_SHARE))
    if all(key.unit == SECONDS for key in costs):
        wholes = turn(plain.compute, seconds * _PLAIN_SHARE)
    else:
        wholes = [probed.timing.driver]  # An emulator is slow, and its time means little.
    listed, roofline = operators(subject.model, shapes_of(inputs)), machine.roofline()
    integer = {operator.position for operator in listed if operator.integer_products}
    holders = {name: operator.position for operator in listed for name in operator.subgraphs}
    totals: dict[str, float] = defaultdict(float)
    for key, cost in costs.items():
        totals[key.unit] += cost
    rows = []
    for key, samples in meter.samples().items():
        products = sum(sample.multiply_accumulates * sample.executions for sample in samples)
        moved = sum(sample.bytes_moved * sample.executions for sample in samples)
        row = Row(
            positions=main_positions(key.origins),
            inside=sorted({holders[o.subgraph] for o in key.origins if o.subgraph in holders}),
            title=_title(key.origins),
            device=key.device,
            kernels=[sample.kernel for sample in samples],
            cost=costs[key],
            unit=key.unit,
            share=costs[key] and costs[key] / totals[key.unit],
            multiply_accumulates=products // runs,
            bytes_moved=moved // runs,
            floor_seconds=None,
            bound=None,
        )
        is_float = integer.isdisjoint(row.positions + row.inside)
        peak = roofline.float_macs if is_float else roofline.int8_macs
        rows.append(_with_floor(row, peak * compiled.threads, roofline.memory_bytes))
    return Profile(
        model=subject.model.name,
        processor=machine.processor(),
        threads=compiled.threads,
        input_shapes=[array.shape for array in inputs],
        roofline=roofline,
        runs=len(wholes),
        seconds=median(wholes),
        rows=rows,
        operators=listed,
        assumptions=subject.assumptions(),
    )


def _measure(meter: _Meter, seconds: float) -> tuple[int, dict[_Key, float]]:
    """The number of runs, and the median cost of each part of a run.

    Devices keep only totals, so those are read after each short round. A mean would blame
    whichever operator was running when the system took the core away.
    """

    def totals() -> dict[_Key, float]:
        return {key: sum(s.cost for s in found) for key, found in meter.samples().items()}

    meter.run()  # The first run touches every page, and is not timed.
    runs, before, end = 1, totals(), time.perf_counter() + seconds
    parts: dict[_Key, list[float]] = defaultdict(list)
    while runs == 1 or time.perf_counter() < end:
        count, started = 0, time.perf_counter()
        while not count or time.perf_counter() - started < seconds / _MOST_ROUNDS:
            meter.run()
            count += 1
        # A whole run can fall between two ticks of the clock, which are 100 ns apart on Windows.
        while (after := totals()) == before and count < _MOST_UNSEEN_RUNS:
            meter.run()
            count += 1
        for key, total in after.items():
            parts[key].append((total - before.get(key, 0)) / count)
        runs, before = runs + count, after
    return runs, {key: median(costs) for key, costs in parts.items()}


def _title(origins: Sequence[Origin]) -> str:
    """As in `3 ADD + 4 RELU`, or `subgraph 1: 0 LESS`."""
    members: dict[str, list[str]] = defaultdict(list)
    for origin in sorted(set(origins), key=lambda origin: (origin.subgraph, origin.position)):
        if origin.position >= 0:
            prefix = f"{origin.subgraph}: " if origin.subgraph else ""
            members[prefix].append(f"{origin.position} {origin.operator}")
    titles = (prefix + " + ".join(names) for prefix, names in members.items())
    return " + ".join(titles) or "inputs and outputs"


def _with_floor(row: Row, peak: float, bandwidth: float) -> Row:
    arithmetic, memory = row.multiply_accumulates / peak, row.bytes_moved / bandwidth
    # The roofline is the CPU's.
    if row.unit != SECONDS or row.device == "gpu" or not max(arithmetic, memory):
        return row
    bound = "arithmetic" if arithmetic >= memory else "memory"
    return row._replace(floor_seconds=max(arithmetic, memory), bound=bound)


def trace(report: Profile) -> dict[str, Any]:
    """The median run in Chrome's trace format, with a track for each device.

    What an emulated device counts is not time. Its rows go into a process of their own, named for
    the scale at which they are drawn, and take no room between the others.
    """
    processes = {unit: n for n, unit in enumerate(dict.fromkeys(r.unit for r in report.rows), 1)}
    tracks: dict[tuple[str, str], int] = {}
    events: list[dict[str, Any]] = []
    for unit, process in processes.items():
        name = report.model if unit == SECONDS else f"Not time: {unit}, 1 ns each"
        events.append({"ph": "M", "name": "process_name", "pid": process, "args": {"name": name}})
    # In whole nanoseconds, or rounding would make neighbours overlap.
    clocks = dict.fromkeys(processes, 0)
    for row in report.rows:
        is_new = (row.unit, row.device) not in tracks
        track = tracks.setdefault((row.unit, row.device), len(processes) + len(tracks) + 1)
        place = {"pid": processes[row.unit], "tid": track}
        if is_new:
            events.append({"ph": "M", "name": "thread_name", **place, "args": {"name": row.device}})
        length = round(row.cost * 1e9 if row.unit == SECONDS else row.cost)
        span = {"ph": "X", "ts": clocks[row.unit] / 1000, "dur": length / 1000}
        about = {"name": row.title, "cat": row.device, "args": row._asdict()}
        events.append(span | place | about)
        clocks[row.unit] += length
    return {"traceEvents": events, "displayTimeUnit": "ms"}
