"""The results as a table for a spreadsheet."""

from __future__ import annotations

import csv
import io
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ranvier.tools.files import replacing

TABLE = "results.csv"
# The columns for each key that a line may have, in their order.
_COLUMNS = {
    "input": ("input",),
    "start": ("start", "end"),
    "rank": ("rank", "number", "label", "score"),
    "box": ("top", "left", "bottom", "right"),
    "pixels": ("left_px", "top_px", "right_px", "bottom_px"),
    "x": ("x", "y", "item"),
    "share": ("share",),
    "error": ("error",),
}
_ALWAYS = {"input", "rank", "error"}
_BYTES_SEARCHED = 1 << 20


def write_table(journal: Path, path: Path) -> None:
    """A row for each finding, or one with the input's error.

    The table gets the journal's date, which later shows that neither has changed.
    """
    date = journal.stat().st_mtime_ns
    if path.exists() and path.stat().st_mtime_ns == date:
        return
    keys = _keys_in(journal)
    columns = [column for key, own in _COLUMNS.items() if key in keys for column in own]
    with replacing(path) as file, journal.open("rb") as lines:
        text = io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="")
        table = csv.writer(text)
        table.writerow(columns)
        for line in lines:
            table.writerows(map(row.get, columns) for row in _rows(json.loads(line)))
        text.detach()
    os.utime(path, ns=(date, date))


def _keys_in(journal: Path) -> set[str]:
    """A quote inside a string is escaped, so a name or a label cannot pass for a key."""
    keys = set(_ALWAYS)
    with journal.open("rb") as file:
        while text := file.read(_BYTES_SEARCHED) + file.readline():
            keys |= {key for key in _COLUMNS.keys() - keys if f'"{key}": '.encode() in text}
    return keys


def _rows(record: dict[str, Any]) -> Iterator[dict[str, Any]]:
    findings = record.pop("top", ())
    shared = {key: _inert(cell) for key, cell in record.items()}
    for rank, finding in enumerate(findings, 1):
        row = {**shared, **finding, "rank": rank, "label": _inert(finding["label"])}
        for key in ("box", "pixels"):
            if finding.get(key):
                row.update(zip(_COLUMNS[key], finding[key], strict=True))
        yield row
    if not findings:
        yield shared


def _inert(cell: object) -> object:
    """A spreadsheet would take some names and labels for formulas."""
    if not isinstance(cell, str):
        return cell
    is_formula = cell.startswith(("\t", "\r")) or cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell
