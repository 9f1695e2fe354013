"""`ranvier bench`"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from ranvier.cli import options, terminal
from ranvier.devices import registry
from ranvier.graph.types import show_shape
from ranvier.tools import units
from ranvier.tools.reports import bench as tool


@click.command()
@options.model
@options.inputs
@click.option(
    "--against", multiple=True, metavar="PEERS", help="Some of litert,onnxruntime,openvino."
)
@options.seconds
@options.preparing
@options.compiling
@options.as_json
def bench(model: Path, against: list[str], seconds: float, as_json: bool, **settings: Any) -> None:
    """Time a model's start and its runs, in turns with other runtimes.

    Without INPUTS it uses seeded random ones.
    """
    subject = options.subject_of(model, **settings)
    with subject.advising_on_shapes():
        found = tool.bench(subject, options.names(against), seconds)
    terminal.report(found, as_json, _show)


def _show(found: tool.Benchmark) -> None:
    shapes = ", ".join(map(show_shape, found.input_shapes)) or "no input"
    terminal.line(f"{found.model} on {shapes}", bold=True)
    threads = units.several(found.threads, "thread")
    terminal.line(f"{', '.join(found.devices)}; {threads} of {found.processor}")
    if "hexagon" in found.devices:
        terminal.line("The DSP is emulated: these are the emulator's times, not a DSP's.")
    if "gpu" in found.devices and not registry.has_real_gpu():
        terminal.line("The adapter is software: these are its times, not a GPU's.")
    terminal.heading("A new process")
    starts = [
        (
            title,
            units.seconds(start.compile_seconds),
            units.seconds(start.first_run_seconds),
            units.size(start.peak_resident_bytes),
        )
        for title, start in (("empty cache", found.cold), ("from the cache", found.warm))
    ]
    terminal.table("<>>>", starts, ("", "Compile", "First run", "Peak memory"))
    terminal.heading("Whole calls from Python")
    titles = ("", "Median", "90%", "99%", "Spread", "Runs/s", "Time", "Difference")
    terminal.table("<>>>>>>>", map(_row, found.runtimes), titles)
    for peer, reason in found.left_out.items():
        terminal.line(f"Left out {peer}: {reason}")


def _row(runtime: tool.Runtime) -> tuple[object, ...]:
    latency = runtime.seconds
    return (
        runtime.name,
        *map(units.seconds, (latency.median, latency.p90, latency.p99)),
        f"{latency.spread:.0%}",
        units.count(runtime.runs_per_second),
        f"{runtime.ratio:.2f}×",
        runtime.difference or "",
    )
