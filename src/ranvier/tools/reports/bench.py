"""How fast a model starts and runs, alone or in turns with other runtimes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from ranvier.graph.errors import DeviceError
from ranvier.tools.difference import Difference, worst
from ranvier.tools.measuring import machine, peers
from ranvier.tools.measuring.startup import Start, empty_cache, start
from ranvier.tools.measuring.timing import Latency, interleave
from ranvier.tools.subject import Subject


class Runtime(NamedTuple):
    """`ratio` is its median time over Ranvier's. `difference` is from Ranvier's outputs."""

    name: str
    seconds: Latency
    runs_per_second: float
    ratio: float
    difference: Difference | None


class Benchmark(NamedTuple):
    """`left_out` says why each peer that is missing could not run."""

    model: str
    processor: str
    threads: int
    devices: list[str]
    input_shapes: list[tuple[int, ...]]
    cold: Start
    warm: Start
    runtimes: list[Runtime]
    left_out: dict[str, str]
    assumptions: list[str]


def bench(subject: Subject, against: Sequence[str], seconds: float) -> Benchmark:
    for peer in against:
        peers.expect_known(peer)
    inputs = subject.arrays()
    with empty_cache():
        cold, warm = start(subject, inputs), start(subject, inputs)
        compiled = subject.compile()
        outputs = compiled.run(*inputs)
    contestants: dict[str, Callable[[], object]] = {"ranvier": partial(compiled.run, *inputs)}
    names = [port.name for port in subject.model.outputs]
    job = peers.Job(subject.path, inputs, names, compiled.threads, subject.signature)
    differences, left_out = {}, {}
    for peer in against:
        try:
            contestants[peer], theirs = peers.start(peer, job)
            differences[peer] = worst(theirs, outputs)
        except DeviceError as error:
            left_out[peer] = error.cause
    latencies = interleave(contestants, seconds)
    ours = latencies["ranvier"].median
    return Benchmark(
        model=subject.model.name,
        processor=machine.processor(),
        threads=compiled.threads,
        devices=list(dict.fromkeys(placed.device for placed in compiled.placement)),
        input_shapes=[array.shape for array in inputs],
        cold=cold,
        warm=warm,
        runtimes=[
            Runtime(name, latency, 1 / latency.mean, latency.median / ours, differences.get(name))
            for name, latency in latencies.items()
        ],
        left_out=left_out,
        assumptions=subject.assumptions(),
    )
