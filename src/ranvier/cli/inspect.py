"""`ranvier inspect`"""

from __future__ import annotations

import sys
from collections import Counter
from pathlib import Path
from typing import Any

import click

from ranvier.cli import options, terminal
from ranvier.tools import units
from ranvier.tools.counting import total
from ranvier.tools.operators import Operator
from ranvier.tools.reports import inspect as tool


@click.command()
@options.model
@options.loading
@click.option("--emit", type=click.Choice(["mlir"]), help="Print a TOSA model with refined types.")
@options.as_json
def inspect(model: Path, emit: str | None, as_json: bool, **settings: Any) -> None:
    """Show a model's inputs, outputs, operators and shapes. MODEL may be - for standard input."""
    subject = options.subject_of(model, **settings)
    if str(model) == "-":
        data = sys.stdin.buffer.read()
        subject = tool.Piped(Path("<stdin>"), subject.signature, shapes=subject.shapes, data=data)
    if emit:
        click.echo(tool.emit_mlir(subject), nl=False)
        return
    found = tool.inspect(subject)
    terminal.report(found, as_json, _show)
    if found.problem and all(port.shape is not None for port in found.inputs):
        raise found.problem


def _show(found: tool.Inspection) -> None:
    facts = [units.size(found.file_bytes), units.several(len(found.operators), "operator")]
    if found.multiply_accumulates is not None and found.weight_bytes is not None:
        facts.append(f"{units.size(found.weight_bytes)} of constants")
        work = units.scaled(found.multiply_accumulates, units.count)
        facts.append(f"multiply-accumulates: {work}")
    terminal.line(f"{found.model}: {', '.join(facts)}", bold=True)
    for title, names in (("Signatures", found.signatures), ("State", found.state)):
        if names:
            terminal.line(f"{title}: {', '.join(map(terminal.shortened, names))}")
    for title, ports in (("Inputs", found.inputs), ("Outputs", found.outputs)):
        terminal.heading(title)
        terminal.table("<<<", [(p.name, p, units.quantization(p.quantization)) for p in ports])
    if found.conditions:
        terminal.heading("Conditions on the inputs")
        terminal.table("<<<", [(c.condition, c.operator, c.because) for c in found.conditions])
    terminal.heading("Operators")
    titles = ("#", "Operator", "Result", "Size", "Constants", "MACs", "Name")
    terminal.table("><<>>><", map(_row, found.operators), titles)
    counts = Counter(operator.name for operator in found.operators).most_common()
    terminal.line()
    terminal.line(", ".join(f"{count} {name}" for name, count in counts))
    if found.has_control_flow:
        terminal.line("Of two branches the larger counts. A loop of unknown length counts once.")
    if any(port.shape is None for port in found.inputs):
        terminal.line("To see every shape, give the inputs of unknown rank a --shape.")
    elif not isinstance(found.multiply_accumulates, int | None):
        terminal.line("For plain figures, fix the inputs' sizes with --shape.")


def _row(operator: Operator) -> tuple[object, ...]:
    nbytes = total(tensor.nbytes or 0 for tensor in operator.outputs)
    amounts = (
        (nbytes, units.size),
        (operator.weight_bytes, units.size),
        (operator.multiply_accumulates, units.count),
    )
    results = [str(tensor) for tensor in operator.outputs]
    return (
        operator.position,
        operator.name,
        ", ".join([*results[:2], "..."] if len(results) > 2 else results),
        *(units.scaled(n, show) if n != 0 else "" for n, show in amounts),
        terminal.shortened(operator.label),
    )
