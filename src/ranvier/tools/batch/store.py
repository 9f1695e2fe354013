"""The folder of results.

An input is finished once its line is in results.jsonl, and its arrays are written before that. So
whenever the process is killed, the whole lines say exactly what is left to do.
"""

from __future__ import annotations

import csv
import io
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import filelock
import numpy as np
from numpy.lib.format import open_memmap

from ranvier.graph.errors import InputError
from ranvier.graph.types import Array
from ranvier.tools.batch.work import Outcome
from ranvier.tools.files import remedy_for, replacing, save_arrays, storable, write_text
from ranvier.tools.media.inputs import damage_to_arrays
from ranvier.tools.plain import to_json

JOURNAL, TABLE, JOB, ARRAYS = "results.jsonl", "results.csv", "job.json", "arrays"
_BOX = ("top", "left", "bottom", "right")
_LONGEST_NAME = 255


class Failure(NamedTuple):
    input: str | int
    error: str


class _Stack(NamedTuple):
    """An open .npy file, where its rows begin, and the shape of one."""

    file: IO[bytes]
    offset: int
    shape: tuple[int, ...]


class Store:
    """`rows` is the number of inputs if they are the rows of an array, to be stacked likewise."""

    def __init__(self, folder: Path, outputs: Sequence[str], rows: int | None) -> None:
        self.folder, self.outputs, self.rows = folder, outputs, rows
        self.journal = folder / JOURNAL
        self.finished = self.failed = 0
        self.first_failure: Failure | None = None
        self._stacks: dict[int, _Stack] = {}
        self._open_files = ExitStack()

    @contextmanager
    def claim(self, job: Mapping[str, Any]) -> Iterator[None]:
        """Make the folder this job's, or check that it is."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(self.folder / ".lock", timeout=0), self._open_files:
                self._check(json.loads(to_json(job)))
                self.journal.touch()
                yield
        except filelock.Timeout:
            raise self._refusal("another batch is writing here", "wait for it to end") from None
        except OSError as error:
            cause = f"the results cannot be written: {error.strerror}"
            raise self._refusal(cause, remedy_for(error, "")) from None

    def resume(self) -> Iterator[str | int]:
        """The names of the finished inputs. A line that was cut short is dropped."""
        length = 0
        for line, record in self._records():
            length += len(line)
            self._count(record["input"], record.get("error"))
            yield record["input"]
        os.truncate(self.journal, length)

    def add(self, outcomes: Sequence[Outcome]) -> None:
        lines = []
        for outcome in outcomes:
            error = outcome.error or self._save(outcome)
            result = {"error": error} if error else {"top": outcome.top}
            lines.append(to_json({"input": outcome.name, **result}) + "\n")
            self._count(outcome.name, error)
        with self.journal.open("a") as journal:
            journal.write("".join(lines))

    def write_table(self) -> None:
        """One line for each class of each input, or one with the input's error."""
        has_boxes = any("box" in best for _, r in self._records() for best in r.get("top", ()))
        with replacing(self.folder / TABLE) as file:
            text = io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="")
            box = _BOX if has_boxes else ()
            columns = ["input", "rank", "number", "label", "score", *box, "error"]
            table = csv.DictWriter(text, columns, extrasaction="ignore")
            table.writeheader()
            for _, record in self._records():
                ranked = [{**best, "rank": n} for n, best in enumerate(record.pop("top", ()), 1)]
                for best in ranked or [{}]:
                    cells = {**record, **best, **dict(zip(_BOX, best.get("box", ()), strict=False))}
                    table.writerow({column: _inert(cell) for column, cell in cells.items()})
            text.detach()

    def _count(self, name: str | int, error: str | None) -> None:
        self.finished += 1
        if error:
            self.failed += 1
            self.first_failure = self.first_failure or Failure(name, error)

    def _check(self, job: dict[str, Any]) -> None:
        path = self.folder / JOB
        if not any((self.folder / name).exists() for name in (JOB, JOURNAL, TABLE, ARRAYS)):
            write_text(path, to_json(job, indent=1) + "\n")
        try:
            earlier = dict(json.loads(path.read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            raise self._refusal("the folder has results that no batch of Ranvier's wrote") from None
        changed = [key for key in job if job[key] != earlier.get(key)]
        if changed and self._holds_only_failures():
            # The job was mistaken, and this is its correction.
            self.journal.write_bytes(b"")
            (self.folder / TABLE).unlink(missing_ok=True)
            write_text(path, to_json(job, indent=1) + "\n")
        elif changed:
            cause = f"the folder has the results of a batch with another {' and '.join(changed)}"
            raise self._refusal(cause, "give the same arguments to resume it")

    def _holds_only_failures(self) -> bool:
        if not self.journal.exists() or (self.folder / ARRAYS).exists():
            return False
        return all("error" in record for _, record in self._records())

    def _refusal(self, cause: str, remedy: str = "") -> InputError:
        remedy = f"{remedy}, or give another --output" if remedy else "give another --output"
        return InputError(cause, where=self.folder, remedy=remedy)

    def _records(self) -> Iterator[tuple[bytes, dict[str, Any]]]:
        with self.journal.open("rb") as journal:
            for number, line in enumerate(journal, 1):
                if not line.endswith(b"\n"):
                    return
                try:
                    record = json.loads(line)
                    record["input"]
                except (ValueError, KeyError, TypeError):
                    cause = f"line {number} of {JOURNAL} is damaged"
                    raise self._refusal(cause, "delete it and the lines after it") from None
                yield line, record

    def _save(self, outcome: Outcome) -> str | None:
        """Write the arrays. The result says why this input's do not fit in with the rest."""
        if isinstance(outcome.name, int):
            errors = [self._stack(i, outcome.name, x) for i, x in enumerate(outcome.arrays)]
            return next(filter(None, errors), None)
        if not outcome.arrays:
            return None
        suffix = "npy" if len(outcome.arrays) == 1 else "npz"
        path = self.folder / ARRAYS / f"{outcome.name}.{suffix}"
        if len(os.fsencode(path.name)) > _LONGEST_NAME:
            return "the name is too long to save arrays under"
        with suppress(FileExistsError, NotADirectoryError):
            path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir() or not path.parent.is_dir():
            return "another input's arrays are in the way of this one's"
        save_arrays(path, self.outputs, outcome.arrays)
        return None

    def _stack(self, position: int, row: int, array: Array) -> str | None:
        array = storable(array[0, ...] if array.shape[:1] == (1,) else array)
        if position not in self._stacks:
            self._stacks[position] = self._open_stack(position, array)
        file, offset, shape = self._stacks[position]
        if array.shape != shape:
            return f"output {position} has the shape {array.shape}, but other rows' have {shape}"
        file.seek(offset + row * array.nbytes)
        file.write(array.tobytes())
        file.flush()
        return None

    def _open_stack(self, position: int, first: Array) -> _Stack:
        path = self.folder / ARRAYS / f"output_{position}.npy"
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            # Rows not yet written are a hole in the file, so this takes no time or memory.
            with replacing(path) as file:
                open_memmap(file.name, "w+", first.dtype, (self.rows, *first.shape))  # type: ignore[no-untyped-call]
        with damage_to_arrays(path):
            stack = np.load(path, mmap_mode="r")
        file = self._open_files.enter_context(path.open("r+b"))
        return _Stack(file, stack.offset, stack.shape[1:])


def _inert(cell: object) -> object:
    """A spreadsheet would take some names and labels for formulas."""
    is_formula = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{cell}" if is_formula else cell
