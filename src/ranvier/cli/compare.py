"""`ranvier compare`"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from ranvier.cli import options, terminal
from ranvier.tools import units
from ranvier.tools.difference import FAST_TOLERANCE, FLOAT_TOLERANCE
from ranvier.tools.reports import compare as tool


@click.command()
@options.model
@options.inputs
@click.option(
    "--against",
    default="reference",
    metavar="OTHER",
    help="A device, another model's path, or a peer: litert, litert-reference, onnxruntime or "
    "openvino. [default: reference]",
)
@click.option(
    "--tolerance",
    type=options.amount,
    metavar="T",
    help="The largest error allowed, over the tensor's largest magnitude. [default: 0 for "
    f"integers, {FLOAT_TOLERANCE} for floats, {FAST_TOLERANCE} with --precision fast, "
    f"{tool.TWIN_TOLERANCE} between two models]",
)
@options.preparing
@options.compiling
@options.as_json
def compare(
    model: Path, against: str, tolerance: float | None, as_json: bool, **settings: Any
) -> None:
    """Find the first tensor where two ways of running a model differ.

    Without INPUTS it uses seeded random ones. The exit status is 1 past the tolerance.
    """
    subject = options.subject_of(model, **settings)
    with subject.advising_on_shapes():
        found = tool.compare(subject, against, tolerance)
    terminal.report(found, as_json, _show)
    if not found.agree:
        raise SystemExit(1)


def _show(found: tool.Comparison) -> None:
    terminal.line(f"{found.model} against {found.against}", bold=True)
    titles = ("#", "Operator", "Largest", "Relative", "RMS", "Unequal", "", "Tensor")
    terminal.table("><>>>><<", map(_row, found.layers + found.outputs), titles)
    if first := found.first_divergence:
        maker = "an output"
        if first.operator:
            maker = f"from operator {first.position} ({first.operator})"
        tensor = f"{terminal.shortened(first.tensor)!r}, {maker}"
        terminal.heading(f"The first tensor that diverges is {tensor}: {first.difference}.")
        if found.agree:
            terminal.line("The outputs agree nonetheless.")
    else:
        layers = units.several(len(found.layers), "layer")
        outputs = units.several(len(found.outputs), "output")
        terminal.heading(f"They agree on {layers} and {outputs}.")


def _row(row: tool.Row) -> tuple[object, ...]:
    found = row.difference
    return (
        "" if row.position is None else row.position,
        row.operator or "output",
        *(f"{figure:.3g}" for figure in (found.largest, found.relative, found.rms)),
        f"{found.unequal:,}",
        "noise" if row.noise else "" if row.within else "DIVERGES",
        terminal.shortened(row.tensor),
    )
