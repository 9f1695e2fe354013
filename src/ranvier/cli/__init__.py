"""The `ranvier` command. Each subcommand is the function of its name in the module of its name."""

from __future__ import annotations

import importlib
import io
import sys
from typing import Any

from ranvier.graph.errors import Error, LimitError

try:
    import click
except KeyboardInterrupt:  # From here on, click answers Ctrl-C.
    sys.exit("Aborted!")

COMMANDS = (
    "run", "exec", "generate", "inspect", "explain", "bench", "profile", "compare", "batch",
    "compile", "export", "nnapi-library", "devices", "cache",
)  # fmt: skip


class _Commands(click.Group):
    """Imports a subcommand only when it is used, and shows errors without a traceback."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        name = cmd_name.replace("-", "_")
        command: click.Command = getattr(importlib.import_module(f"{__name__}.{name}"), name)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # The reader has seen enough, and click ends quietly.
        except Error as error:
            shown = error
        except MemoryError:
            shown = LimitError("the memory ran out")
        except OSError as error:
            shown = Error(str(error), remedy="check the free space and the permissions")
        click.echo(f"{type(shown).__name__}: {shown}", err=True)
        raise SystemExit(1)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="ranvier", prog_name="ranvier")
def main() -> None:
    """Run and study TFLite, TOSA and ONNX models. Try `ranvier run --demo`."""
    # A label must not fail a command because the terminal's encoding lacks one of its letters.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
