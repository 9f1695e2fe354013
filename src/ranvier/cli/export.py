"""`ranvier export`"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from ranvier.cli import options, terminal
from ranvier.tools import export as tool
from ranvier.tools import notices, units
from ranvier.tools.export.machines import PROCESSORS, Machine


def _name(text: str) -> str:
    if tool.identifier(text) != text:
        raise ValueError(f"it must suit C, as {tool.identifier(text)} does")
    return text


@click.command()
@options.model
@click.option("--target", type=click.Choice(list(PROCESSORS)), required=True)
@click.option(
    "--processor",
    metavar="NAME",
    help=" ".join(f"For {target}: {', '.join(names)}." for target, names in PROCESSORS.items())
    + " The first is the default.",
)
@click.option(
    "--output", "-o", type=options.PATH, required=True, metavar="DIR", help="Where to write."
)
@click.option(
    "--name",
    type=_name,
    metavar="NAME",
    help="Of the files and the C names. [default: the model's]",
)
@options.loading
@options.as_json
def export(
    model: Path,
    target: str,
    processor: str | None,
    output: Path,
    name: str | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Compile a model into an object file and a C header."""
    machine, subject = Machine.named(target, processor), options.subject_of(model, **settings)
    name = name or tool.identifier(model.stem)
    shapes = subject.given_shapes
    with notices.compiling(model.name):
        found = tool.export(subject.model, shapes, machine, output, name)
    terminal.report(found, as_json, _show)


def _show(found: tool.Export) -> None:
    terminal.line(f"Exported for {found.target} ({found.processor})", bold=True)
    rows = [
        ("Object", f"{found.object}, {units.scaled(found.object_bytes, units.size)}"),
        ("Header", found.header),
        ("Function", found.function),
        ("Arena", units.scaled(found.arena_bytes, units.size)),
    ]
    terminal.table("<<", rows)
