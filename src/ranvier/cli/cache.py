"""`ranvier cache`"""

from __future__ import annotations

import time
from pathlib import Path
from typing import NamedTuple

import click

from ranvier.cli import options, terminal
from ranvier.native import cache as store
from ranvier.tools import units


class Contents(NamedTuple):
    directory: Path
    nbytes: int
    limit_bytes: int
    freed_bytes: int | None
    entries: list[store.Entry]


@click.command()
@click.argument("action", type=click.Choice(["show", "clear"]), default="show")
@options.as_json
def cache(action: str, as_json: bool) -> None:
    """Show the compile cache, or clear it. RANVIER_CACHE moves it."""
    freed = store.clear() if action == "clear" else None
    entries = sorted(store.entries(), key=lambda entry: -entry.used)
    nbytes = sum(entry.nbytes for entry in entries)
    found = Contents(Path(store.directory()), nbytes, store.size_limit(), freed, entries)
    terminal.report(found, as_json, _show)


def _show(found: Contents) -> None:
    if found.freed_bytes is not None:
        terminal.line(f"Freed {units.size(found.freed_bytes)}.")
    used = f"{units.size(found.nbytes)} of at most {units.size(found.limit_bytes)}"
    terminal.line(f"{found.directory}: {used}", bold=True)
    if found.entries:
        terminal.table("<><<", map(_row, found.entries), ("Last used", "Size", "Kind", "Model"))


def _row(entry: store.Entry) -> tuple[str, ...]:
    used = time.strftime("%F %H:%M", time.localtime(entry.used))
    return used, units.size(entry.nbytes), entry.kind, entry.model
