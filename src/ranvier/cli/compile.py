"""`ranvier compile`"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from ranvier.cli import options, terminal
from ranvier.tools import units
from ranvier.tools.ahead import Ahead, compile_ahead


@click.command()
@options.model
@click.option(
    "--output", "-o", type=options.PATH, required=True, metavar="DIR", help="The folder to add to."
)
@click.option(
    "--target",
    "targets",
    multiple=True,
    metavar="NAMES",
    help="Instruction sets, as avx2,avx512-vnni. [default: this processor's]",
)
@options.loading
@options.precision
@options.as_json
def compile(model: Path, output: Path, targets: list[str], as_json: bool, **settings: Any) -> None:
    """Compile a model ahead, into a cache for other machines."""
    found = compile_ahead(options.subject_of(model, **settings), options.names(targets), output)
    terminal.report(found, as_json, _show)


def _show(found: Ahead) -> None:
    terminal.line(f"Compiled for {', '.join(found.targets)}", bold=True)
    terminal.line(f"{found.folder} holds {units.size(found.nbytes)}. Set RANVIER_CACHE to it.")
