"""`ranvier profile`"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from ranvier.cli import options, terminal
from ranvier.graph.types import show_shape
from ranvier.tools import units
from ranvier.tools.files import write_text
from ranvier.tools.plain import to_json
from ranvier.tools.reports import profile as tool
from ranvier.tools.reports.explain import explain
from ranvier.tools.reports.page import page


@click.command()
@options.model
@options.inputs
@click.option("--trace", type=options.PATH, metavar="FILE", help="Write a trace for Perfetto.")
@options.html
@options.seconds
@options.preparing
@options.compiling
@options.as_json
def profile(
    model: Path,
    trace: Path | None,
    html: Path | None,
    seconds: float,
    as_json: bool,
    **settings: Any,
) -> None:
    """Time each operator against this machine's roofline.

    Without INPUTS it uses seeded random ones.
    """
    subject = options.subject_of(model, **settings)
    subject.expect_apart(trace, html)
    with subject.advising_on_shapes():
        found = tool.profile(subject, seconds)
    if trace:
        # Perfetto would show the \u escapes in a track's name as they are.
        write_text(trace, to_json(tool.trace(found), escaped=False))
    if html:
        write_text(html, page(subject, found.operators, explain(subject, subject.arrays()), found))
    terminal.report(found, as_json, _show)


def _show(found: tool.Profile) -> None:
    shapes = ", ".join(map(show_shape, found.input_shapes)) or "no input"
    summary = f"{found.summary} (the median of {found.runs:,})"
    terminal.line(f"{found.model} on {shapes}: {summary}", bold=True)
    terminal.line(
        f"One core of {found.processor} peaks at "
        f"{units.count(found.roofline.float_macs)}MAC/s in float32, "
        f"{units.count(found.roofline.int8_macs)}MAC/s in 8 bits and "
        f"{units.size(found.roofline.memory_bytes)}/s from memory."
    )
    terminal.heading("Operators, the slowest first")
    titles = ("Cost", "Share", "MAC/s", "Bytes/s", "Roofline", "Device", "Operators", "Result")
    results = {o.position: str(o.outputs[0]) for o in found.operators if o.outputs}
    rows = [
        (
            *_figures(row),
            terminal.shortened(row.title, 72),
            results.get(max(row.positions, default=-1), ""),
        )
        for row in sorted(found.rows, key=lambda row: (row.unit, -row.cost))
    ]
    terminal.table(">>>>><<<", rows, titles)
    terminal.heading("Devices")
    totals: dict[tuple[str, str], float] = {}
    for row in found.rows:
        totals[row.device, row.unit] = totals.get((row.device, row.unit), 0) + row.cost
    terminal.table("<>", [(device, units.cost(n, unit)) for (device, unit), n in totals.items()])


def _figures(row: tool.Row) -> tuple[str, ...]:
    def rate(amount: int) -> str:
        is_timed = row.unit == tool.SECONDS and row.cost
        return units.count(amount / row.cost) if amount and is_timed else ""

    roofline = ""
    if row.floor_seconds and row.cost:
        bound = "MAC" if row.bound == "arithmetic" else "mem"
        roofline = f"{row.floor_seconds / row.cost:.0%} {bound}"
    return (
        units.cost(row.cost, row.unit),
        f"{row.share:.1%}",
        rate(row.multiply_accumulates),
        rate(row.bytes_moved),
        roofline,
        row.device,
    )
