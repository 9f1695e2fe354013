"""`ranvier explain`"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from ranvier.cli import options, terminal
from ranvier.tools import units
from ranvier.tools.files import write_text
from ranvier.tools.operators import operators, shapes_of
from ranvier.tools.reports import explain as tool
from ranvier.tools.reports.page import page


@click.command()
@options.model
@options.inputs
@click.option("--verbose", "-v", is_flag=True, help="Print the graph that each device receives.")
@options.html
@options.compiling
@options.as_json
def explain(model: Path, verbose: bool, html: Path | None, as_json: bool, **settings: Any) -> None:
    """Show where each operator runs, and why.

    INPUTS are needed only where the plan depends on their ranks or values.
    """
    subject = options.subject_of(model, **settings)
    subject.expect_apart(html)
    inputs = subject.arrays() if subject.files else None
    found = tool.explain(subject, inputs, listings=verbose)
    if html:
        shapes = shapes_of(inputs) if inputs else subject.given_shapes
        write_text(html, page(subject, operators(subject.model, shapes), found))
    terminal.report(found, as_json, _show)


def _show(found: tool.Explanation) -> None:
    origin = "from the cache" if found.cached else "newly compiled"
    terminal.line(f"{found.model}: {found.summary}, {origin}", bold=True)
    terminal.line(f"Devices in order of preference: {', '.join(found.devices)}")
    terminal.heading("Steps")
    rows = [
        (
            number,
            step.device,
            units.scaled(step.bytes_in, units.size),
            units.scaled(step.bytes_out, units.size),
            units.seconds(step.estimated_seconds),
            terminal.ranges(step.operators),
        )
        for number, step in enumerate(found.steps)
    ]
    terminal.table("><>>><", rows, ("#", "Device", "In", "Out", "Estimate", "Operators"))
    refused: dict[tuple[str, tool.Refused], list[int]] = {}
    for operator in found.operators:
        for refusal in operator.refusals:
            refused.setdefault((operator.name, refusal), []).append(operator.position)
    terminal.heading("Refusals" if refused else "No device refused an operator.")
    for (name, refusal), positions in refused.items():
        terminal.line(f"  {refusal.device} refused {name}: {terminal.ranges(positions)}")
        for part in ("needs", "found", "remedy"):
            if text := getattr(refusal, part):
                terminal.line(f"    {part + ':':7} {text}")
    for number, step in enumerate(found.steps):
        if step.listing is not None:
            terminal.heading(f"Step {number}, as {step.device} receives it")
            for text in step.listing.splitlines():
                terminal.line(f"  {text}")
