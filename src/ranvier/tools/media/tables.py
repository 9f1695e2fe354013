"""Rows of numbers in text, as programs and spreadsheets save them."""

from __future__ import annotations

import csv
import io
import math
import re
from typing import IO

import numpy as np

from ranvier.graph.errors import InputError, LimitError
from ranvier.graph.source import Port
from ranvier.graph.types import Array, show_shape
from ranvier.tools.units import several

_MOST_BYTES = 1 << 26
_NUMBER = re.compile(r"[+-]?((\d+([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?|nan|inf|infinity)", re.I | re.A)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
# A spreadsheet's #N/A is no comment.
_COMMENT = re.compile(r"#+(\s|$)")
_INDEX_TITLES = ("", "index", "Unnamed: 0")

Row = tuple[int, list[str]]


def read_text(file: IO[bytes], subject: str) -> str:
    """`subject` begins a sentence about the contents, as in "the labels are"."""
    data = file.read(_MOST_BYTES + 1)
    if len(data) > _MOST_BYTES:
        raise LimitError(f"{subject} over {_MOST_BYTES:,} bytes of text")
    try:
        text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(f"{subject} not UTF-8 text", remedy="save the file as UTF-8")
    return text.replace("\N{NO-BREAK SPACE}", " ")


def split_rows(text: str, otherwise: str = ",") -> list[Row]:
    """The cells of each line that has any, with the line's number."""
    lines = text.split("\n")
    used = [line for line in lines if line.strip(" \t;,") and not line.startswith(("#", "sep="))]
    # Titles are at the top, and a comma may be a decimal one.
    sample = re.sub(r'"[^"]*"', "", "\n".join(line.strip() for line in used[len(used) // 2 :][:20]))
    delimiter = next((mark for mark in "\t;|," if mark in sample), otherwise)
    if delimiter == " ":
        lines = [line.strip() for line in lines]
    reader = csv.reader((f"{line}\n" for line in lines), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise InputError(f"line {reader.line_num}: {error}", remedy="save it as CSV") from None
    for _, cells in rows:
        while cells and not cells[-1]:
            cells.pop()
    return [(line, cells) for line, cells in rows if cells and not cells[0].startswith("sep=")]


def read_numbers(file: IO[bytes]) -> Array:
    """A matrix, without the titles above it or a column that only numbers its rows."""
    text = read_text(file, "the numbers are").replace("\N{MINUS SIGN}", "-")
    rows = [row for row in split_rows(text, " ") if not _COMMENT.match(row[1][0])]
    first = next((i for i, (_, cells) in enumerate(rows) if _holds_data(cells)), None)
    if first is None or text.startswith(("%", "<", "{")):
        raise InputError(
            "the file is not an array, a picture or a sound in a format that Ranvier reads",
            remedy="save it as .npy, .npz, CSV, PNG, JPEG, WAV, FLAC or MP3",
        )
    if _numbers_the_columns(rows[first:]):
        first += 1
    titles, rows = rows[first - 1][1] if first else [], rows[first:]
    width = len(rows[0][1])
    for line, cells in rows:
        if len(cells) != width:
            cause = (
                f"line {line} has {several(len(cells), 'value')}, but line {rows[0][0]} has {width}"
            )
            raise InputError(cause, remedy="give every row as many numbers, and nothing else")
        for column, cell in enumerate(cells, 1):
            if not _NUMBER.fullmatch(cell):
                cause = f"line {line}, column {column} has {cell[:40]!r}, which is not a number"
                raise InputError(cause, remedy="write plain numbers, such as -1234.5")
    _expect_one_decimal_mark(rows)
    table = np.array([[float(cell.replace(",", ".")) for cell in cells] for _, cells in rows])
    has_index = len(titles) == width > 1 and titles[0] in _INDEX_TITLES
    return table[:, 1:] if has_index else table


def _holds_data(cells: list[str]) -> bool:
    """A row with a slip in it is still data, so that it is reported and not taken for titles."""
    numbers = sum(bool(_NUMBER.fullmatch(cell)) for cell in cells)
    return 2 * numbers >= len(cells)


def _numbers_the_columns(rows: list[Row]) -> bool:
    """pandas gives columns with no names the titles 0, 1, 2."""
    cells = rows[0][1]
    titles = cells if cells[0] else cells[1:]
    if len(rows) < 2 or titles != [str(number) for number in range(len(titles))]:
        return False
    return not cells[0] or (len(cells) > 1 and all("." in cell for cell in rows[1][1]))


def _expect_one_decimal_mark(rows: list[Row]) -> None:
    commas = [(line, cell) for line, cells in rows for cell in cells if "," in cell]
    if not commas:
        return
    has_points = any("." in cell for _, cells in rows for cell in cells)
    if has_points or all(_THOUSANDS.fullmatch(cell) for _, cell in commas):
        line, cell = commas[0]
        raise InputError(
            f"line {line} has {cell!r}, whose comma may mark decimals or thousands",
            remedy="write decimals with a point, and no mark between thousands",
        )


def shaped(table: Array, port: Port) -> Array:
    """Rows run along the input's last axis, or each holds a whole item."""
    if port.shape is None:
        return table
    shape = [dim if isinstance(dim, int) else -1 for dim in port.shape]
    axes = [axis for axis, extent in enumerate(shape) if extent != 1]
    rows, columns = table.shape
    fixed = math.prod(extent for extent in shape if extent != -1)
    single = [1 if extent == -1 else extent for extent in shape]
    is_line = 1 in table.shape
    if is_line and table.size == fixed:
        return table.reshape(single)
    if is_line and fixed == 1 and axes:
        single[axes[-1]] = table.size
        return table.reshape(single)
    if len(axes) >= 2 and shape[axes[-1]] in (columns, -1) and shape[axes[-2]] in (rows, -1):
        single[axes[-2]], single[axes[-1]] = rows, columns
        if math.prod(single) == table.size:
            return table.reshape(single)
    if len(shape) > 1 and shape[0] in (1, -1) and columns == fixed:
        return table.reshape(rows, *single[1:])
    raise InputError(
        f"the file has {several(rows, 'row')} of {several(columns, 'number')}, "
        f"but input {port.name!r} has the shape {show_shape(port.shape)}",
        remedy="give a column for each place along the last axis, or a row for each whole item",
    )
