"""`ranvier batch`"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from ranvier.cli import options, terminal
from ranvier.tools import notices, units
from ranvier.tools.batch import job


@click.command()
@options.model
@click.argument("inputs", nargs=-1, required=True)
@click.option(
    "--output", "-o", type=options.PATH, required=True, metavar="DIR", help="The results' folder."
)
@click.option(
    "--format",
    "form",
    type=click.Choice(["csv", "jsonl"]),
    default="csv",
    show_default=True,
    help="How to list the top classes.",
)
@click.option("--arrays/--no-arrays", default=True, help="Whether to save the outputs themselves.")
@click.option("--retry", is_flag=True, help="Run every input that failed again.")
@click.option("--jobs", type=options.POSITIVE, metavar="N", help="Inputs at once. [default: cores]")
@click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster.")
@click.option(
    "--wait",
    type=options.amount,
    default="30",
    metavar="S",
    help="How long a cluster may be without workers. [default: 30]",
)
@options.labelling
@options.preparing
@options.compiling
@options.as_json
def batch(
    model: Path,
    inputs: tuple[str, ...],
    output: Path,
    form: str,
    arrays: bool,
    retry: bool,
    jobs: int | None,
    scheduler: str | None,
    wait: float,
    labels: Path | None,
    top: int | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Run a model over many inputs, here or on a cluster.

    INPUTS are folders, files or patterns, or one .npy file of rows. The same command does only
    what is left, new or changed. The exit status is 1 if any input failed.
    """
    subject = options.subject_of(model, **settings)
    how = job.Settings(inputs, output, form == "csv", arrays, retry, jobs, scheduler, wait)
    with _progress_bar() as progress:
        watcher = job.Watcher(progress, notices.say)
        summary = job.batch(subject, subject.answerer(labels, top), how, watcher)
    terminal.report(summary, as_json, _show)
    if summary.failed:
        raise SystemExit(1)


@contextmanager
def _progress_bar() -> Iterator[Callable[[int, int], None]]:
    if not sys.stderr.isatty():
        yield lambda finished, total: None
        return
    from rich import progress
    from rich.console import Console

    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
    with progress.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=None)
        yield lambda finished, total: bar.update(task, completed=finished, total=total)


def _show(summary: job.Summary) -> None:
    if summary.note:
        terminal.line(f"first input: {summary.note}")
    text = units.several(summary.ran, "input")
    text += f" in {units.seconds(summary.seconds)}, {summary.inputs_per_second:,.0f} a second"
    if summary.resumed:
        text += f"; {summary.resumed:,} were finished before"
    terminal.line(text)
    reasons = {
        "Redone, having changed, been lost or failed": summary.redone,
        "Dropped, being gone": summary.dropped,
        "Run again, as version 1 of the folder did not record what they were": summary.rechecked,
    }
    for reason, count in reasons.items():
        if count:
            terminal.line(f"{reason}: {units.several(count, 'input')}.")
    if first := summary.first_failure:
        terminal.line(f"The first that failed is {first.input!r}: {first.error}")
    failures = f", with the reasons why {summary.failed:,} failed" if summary.failed else ""
    terminal.line(f"The results are in {summary.results}{failures}.")
