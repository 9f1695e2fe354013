"""`ranvier exec`"""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NoReturn

import click

from ranvier.graph.errors import InputError, printable
from ranvier.native.processes import become
from ranvier.switch import ledger, switch_children

# As a shell has them.
_CANNOT_RUN, _NOT_FOUND = 126, 127


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--report", is_flag=True, help="At the end, list which models ran where.")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def exec(report: bool, command: Sequence[str]) -> None:
    """Run a program with Ranvier in place of ONNX Runtime and LiteRT.

    As in `ranvier exec python app.py`. Its child processes are switched too.
    """
    program = shutil.which(command[0])
    if program is None and not os.path.exists(command[0]):
        _fail(command[0], "there is no such command", _NOT_FOUND)
    environment, afterwards = dict(os.environ), None
    switch_children(environment)
    if report:
        folder = tempfile.TemporaryDirectory(prefix="ranvier-", ignore_cleanup_errors=True)
        environment[ledger.FOLDER_VARIABLE], afterwards = folder.name, partial(_report, folder)
    try:
        become(program or command[0], command, environment, afterwards)
    except OSError as error:
        _fail(command[0], f"it cannot be run: {error.strerror}", _CANNOT_RUN)


def _fail(name: str, cause: str, status: int) -> NoReturn:
    remedy = "give a program, as in `ranvier exec python app.py`"
    click.echo(f"InputError: {InputError(cause, where=name, remedy=remedy)}", err=True)
    sys.exit(status)


def _report(folder: tempfile.TemporaryDirectory[str]) -> None:
    """On standard error, since the output is the program's."""
    with folder:
        found = ledger.entries(Path(folder.name))
    lines = ["ranvier: where the models ran" if found else "ranvier: no model was opened"]
    width = max((len(entry.runtime) for entry in found), default=0)
    for (model, runtime, reason), count in found.items():
        times = f" (opened {count} times)" if count > 1 else ""
        lines.append(f"  {runtime:<{width}}  {model}{times}{': ' * bool(reason)}{reason}")
    for line in lines:
        click.echo(printable(line).replace("\n", "\\n"), err=True)
