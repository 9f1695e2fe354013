"""`ranvier nnapi-library`"""

from __future__ import annotations

from pathlib import Path

import click

from ranvier.cli import options, terminal
from ranvier.tools import nnapi_library as tool


@click.command("nnapi-library")
@click.option(
    "--output", "-o", type=options.PATH, required=True, metavar="DIR", help="Where to write."
)
@options.as_json
def nnapi_library(output: Path, as_json: bool) -> None:
    """Write NNAPI's C library and header, to run on this Python."""
    terminal.report(tool.write_library(output), as_json, _show)


def _show(found: tool.Written) -> None:
    rows = [("Library", found.library), ("Header", found.header), ("Python", found.python)]
    terminal.table("<<", rows)
    if found.libpython is None:
        terminal.line("This Python has no libpython, so the library serves only Python programs.")
