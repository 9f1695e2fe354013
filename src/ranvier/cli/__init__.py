"""The `ranvier` command. Each subcommand is the function of its name in the module of its name."""

from __future__ import annotations

import importlib
import io
import sys
from typing import Any

import click

from ranvier.graph.errors import Error, LimitError

COMMANDS = (
    *("run", "inspect", "explain", "bench", "profile", "compare", "batch", "export"),
    *("devices", "cache"),
)


class _Commands(click.Group):
    """Imports a subcommand only when it is used, and shows errors without a traceback."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = getattr(
            importlib.import_module(f"{__name__}.{cmd_name}"), cmd_name
        )
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (Error, MemoryError) as error:
            shown = error if isinstance(error, Error) else LimitError("the memory ran out")
            click.echo(f"{type(shown).__name__}: {shown}", err=True)
            ctx.exit(1)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="ranvier", prog_name="ranvier")
def main() -> None:
    """Run and study TFLite, TOSA and ONNX models. Try `ranvier run --demo`."""
    # A label must not fail a command because the terminal's encoding lacks one of its letters.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
