"""`ranvier devices`"""

from __future__ import annotations

import click

from ranvier.cli import options, terminal
from ranvier.devices import registry


@click.command()
@options.as_json
def devices(as_json: bool) -> None:
    """List the devices, and why any is unavailable."""
    terminal.report(registry.survey(), as_json, _show)


def _show(found: list[registry.DeviceInfo]) -> None:
    rows = [
        (d.name, d.provider, f"unavailable: {d.unavailable}" if d.unavailable else d.version)
        for d in found
    ]
    terminal.table("<<<", rows, ("Device", "From", "Version"))
