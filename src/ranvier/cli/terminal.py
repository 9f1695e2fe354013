"""Prints reports. Names from a model are escaped, so they cannot steer the terminal."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import click

from ranvier.graph.errors import printable
from ranvier.tools.plain import to_json

Report = TypeVar("Report")

_MOST_RANGES = 12


def report(found: Report, as_json: bool, show: Callable[[Report], None]) -> None:
    if as_json:
        click.echo(to_json(found, indent=2))
    else:
        show(found)


def line(text: str = "", *, bold: bool = False) -> None:
    click.echo(click.style(_escaped(text), bold=True) if bold else _escaped(text))


def heading(text: str) -> None:
    line()
    line(text, bold=True)


def table(alignments: str, rows: Iterable[Sequence[object]], titles: Sequence[str] = ()) -> None:
    """`alignments` has a < or a > for each column."""
    cells = [[_escaped(str(cell)) for cell in row] for row in (titles, *rows) if row]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for number, row in enumerate(cells):
        padded = (f"{c:{a}{w}}" for c, a, w in zip(row, alignments, widths, strict=True))
        text = "  " + "  ".join(padded).rstrip()
        click.echo(click.style(text, dim=True) if titles and not number else text)


def shortened(name: str, longest: int = 48) -> str:
    """Converters join the names of all that they fuse. The JSON reports have them whole."""
    half = longest // 2
    return name if len(name) <= longest else f"{name[: half - 3]}...{name[-half:]}"


def ranges(numbers: Sequence[int]) -> str:
    """Ascending numbers as `0-3, 7`, or summed up if they are too scattered for that."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    if len(runs) > _MOST_RANGES:
        return f"{len(numbers):,} from {numbers[0]} to {numbers[-1]}"
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def _escaped(text: str) -> str:
    return printable(text).replace("\n", "\\n")
