"""The names of a model's classes, from text, CSV or JSON."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO, NamedTuple

from ranvier.graph.errors import InputError
from ranvier.tools.media.tables import read_text, split_rows

BACKGROUND = ("background", "???", "dummy", "__background__")
_IMAGENET_CLASSES = 1000
_MOST_CLASSES = 1_000_000
_UNNAMED = ("???", "n/a", "unused", "none", "-")
# Titles of columns and keys of objects, the likeliest first.
_NAMES = (
    "display_name", "displayname", "name", "class_name", "classname", "label_name", "label",
    "labels", "class", "category", "description",
)  # fmt: skip
_NUMBERS = ("index", "idx", "id", "class_id", "classid", "label_id", "number", "label", "class", "")
_LISTS = ("id2label", "labels", "names", "classes", "class_names", "categories", "label2id")


class Labels(NamedTuple):
    """`numbered` says that the file gave each name's place, so a blank is a class with no name."""

    names: tuple[str, ...] = ()
    numbered: bool = False

    def fitted(self, classes: int) -> Sequence[str]:
        """One label for each class, or none. Lists and models differ over a background class."""
        names = self.names
        if len(names) > classes and not self.numbered:
            names = tuple(filter(None, names))
        if len(names) == _IMAGENET_CLASSES == classes - 1:
            return (BACKGROUND[0], *names)
        if len(names) == classes + 1 and names[0].lower() in BACKGROUND:
            return names[1:]
        return names if len(names) == classes else ()


def read_labels(file: IO[bytes], suffix: str) -> Labels:
    text = read_text(file, "the labels are").strip()
    labels = _parse(text, suffix) if text else Labels()
    if not any(labels.names):
        raise InputError("the file has no labels", remedy="write one label a line")
    return labels


def _parse(text: str, suffix: str) -> Labels:
    if suffix == ".json" or text.startswith(("{", "[")):
        if (document := parse_literal(text)) is not None:
            return from_document(document)
        if suffix == ".json":
            raise InputError("the file is not valid JSON", remedy="save or download it again")
    first = re.split(r"[,;\t]", text.partition("\n")[0].lower())
    if suffix in (".csv", ".tsv") or (first[0] in _NUMBERS and first[-1] in _NAMES and first[1:]):
        return _from_table(text)
    return _from_lines([line.strip() for line in text.split("\n")])


def parse_literal(text: str) -> object:
    """JSON, or a dictionary as Python prints it. None if it is neither."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return parse(text)
    return None


def from_document(document: object) -> Labels:
    if isinstance(document, dict):
        lists = (document.get(key) for key in _LISTS)
        document = next((found for found in lists if isinstance(found, dict | list)), document)
    if isinstance(document, list) and document:
        if all(isinstance(name, str) for name in document):
            return Labels(tuple(document), numbered=True)
        if all(isinstance(entry, dict) for entry in document):
            titles = list(document[0])
            rows = [[str(entry.get(title, "")) for title in titles] for entry in document]
            if found := _from_columns(list(map(str, titles)), rows):
                return found
    if isinstance(document, dict) and document:
        # Keras gives each class as [its id in WordNet, its name].
        names = [v[-1] if isinstance(v, list) and v else v for v in document.values()]
        if all(map(_is_number, document)) and all(isinstance(name, str) for name in names):
            return _numbered(list(document), names)
        if all(type(number) is int and number >= 0 for number in names):
            return _numbered(names, list(map(str, document)))
    raise InputError(
        "the JSON has no labels",
        remedy='give a list of names, an object such as {"0": "cat"}, or a config with "id2label"',
    )


def _from_table(text: str) -> Labels:
    rows = [cells for _, cells in split_rows(text)]
    for place, titles in enumerate(rows[:-1][:8]):
        is_whole = len(titles) >= len(rows[-1])
        if is_whole and (found := _from_columns(titles, rows[place + 1 :])):
            return found
    if all(len(cells) == 1 for cells in rows):
        return _from_lines([cells[0] for cells in rows])
    if len(rows) == 1:
        return Labels(tuple(rows[0]))
    if all(len(cells) > 1 and _is_number(cells[0]) for cells in rows):
        return _numbered([cells[0] for cells in rows], [cells[-1] for cells in rows])
    if all(len(cells) == 2 and _is_number(cells[1]) for cells in rows):
        return _numbered([cells[1] for cells in rows], [cells[0] for cells in rows])
    raise InputError(
        "nothing says which column has the labels",
        remedy="give that column the title 'name', and one of class numbers the title 'index'",
    )


def _from_columns(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> Labels | None:
    columns = {
        re.sub(r"[\s-]+", "_", title.lower()): [row[i] if i < len(row) else "" for row in rows]
        for i, title in enumerate(titles)
    }
    counting = [t for t in _NUMBERS if t in columns and all(map(_is_number, columns[t]))]
    naming = [t for t in _NAMES if t in columns and t not in counting[:1]]
    if not naming:
        return None
    for title, cells in zip(titles, zip(*rows, strict=False), strict=False):
        if title.lower() in _NUMBERS[:2] and not all(map(_is_number, cells)):
            slip = next(cell for cell in cells if not _is_number(cell))
            raise InputError(
                f"{slip!r} is not a class's number", remedy="correct or remove its row"
            )
    if any(len(row) > len(titles) for row in rows):
        raise InputError(
            "a row has more cells than titles", remedy="put names with commas in quotes"
        )
    names = columns[naming[0]]
    return _numbered(columns[counting[0]], names) if counting else Labels(tuple(names))


def _from_lines(lines: list[str]) -> Labels:
    """Lines may be numbered, as in `3 cat`. But the number is part of a label like `36 degrees`."""
    found = [re.fullmatch(r"(\d{1,6})(?:[\s:,]+|[.)]\s+)(.+)", line) for line in lines if line]
    entries = {int(match[1]): match[2] for match in found if match}
    if not entries or len(entries) != len(found):
        return Labels(tuple(lines))
    has_gaps = max(entries) - min(entries) >= len(entries)
    if not _name_classes(entries, has_gaps):
        return Labels(tuple(lines))
    if 0 in entries:
        return _numbered(list(entries), list(entries.values()))
    if has_gaps and max(entries) < 2 * len(entries):
        raise InputError(
            f"the labels are numbered from {min(entries)} with gaps, so their classes are in doubt",
            remedy="number them from 0, as the model does",
        )
    return Labels(tuple(lines))


def _name_classes(entries: Mapping[int, str], has_gaps: bool) -> bool:
    """Whether what follows the numbers tells the classes apart."""
    names = [name for name in entries.values() if name.lower() not in _UNNAMED]
    if has_gaps:
        names = [re.sub(r"\d", "", name) for name in names]
    return len(set(names)) >= 0.75 * len(names)


def _numbered(numbers: Sequence[object], names: Sequence[str]) -> Labels:
    by_number = {int(str(number)): name for number, name in zip(numbers, names, strict=True)}
    if len(by_number) < len(names) or max(by_number) >= _MOST_CLASSES:
        raise InputError(
            f"two labels have the same number, or one is past {_MOST_CLASSES:,}",
            remedy="give each label the number of its class",
        )
    return Labels(tuple(by_number.get(n, "") for n in range(max(by_number) + 1)), numbered=True)


def _is_number(cell: object) -> bool:
    return bool(re.fullmatch(r"[0-9]{1,9}", str(cell)))
