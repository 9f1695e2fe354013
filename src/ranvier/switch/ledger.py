"""Where each model runs: decided here, logged if it is not on Ranvier, and kept for `--report`."""

from __future__ import annotations

import json
import os
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

from ranvier.graph.errors import (
    DataError,
    Error,
    InternalError,
    LimitError,
    ModelError,
    ShapeError,
    UndecidedError,
    UnsupportedError,
    printable,
)
from ranvier.graph.forks import unforked
from ranvier.switch import originals

# The folder in which each process keeps a file of its models.
FOLDER_VARIABLE = "RANVIER_EXEC_REPORT"
RANVIER, NOWHERE = "Ranvier", "refused"

Original = TypeVar("Original")
Result = TypeVar("Result")


class Entry(NamedTuple):
    model: str
    runtime: str
    reason: str


def is_refusal(error: BaseException | None) -> bool:
    """Whether Ranvier will not do what may well be sound."""
    return isinstance(error, UnsupportedError | UndecidedError | LimitError | InternalError)


def may_be_refusal(error: BaseException | None) -> bool:
    """Until a model has run, Ranvier may simply be stricter than the original."""
    return is_refusal(error) or isinstance(error, ModelError | ShapeError | DataError)


class Account:
    """Of one model that the program has opened, through the replaced `module`."""

    def __init__(self, model: object, module: str) -> None:
        if isinstance(model, str | os.PathLike):
            self._model = os.fsdecode(model)
        else:
            size = len(model) if isinstance(model, bytes | bytearray | memoryview) else 0
            self._model = f"a model of {size:,} bytes"
        self._module, self._key = module, f"{time.time_ns():020} {os.getpid()} {id(self)}"

    def runs_on_ranvier(self) -> None:
        self._record(RANVIER, "")

    def hand_back(
        self,
        error: Error,
        is_certain: bool,
        open_original: Callable[[], Original],
        adopt: Callable[[Original], None],
        again: Callable[[Original], Result],
    ) -> Result:
        """Do `again` on the original what failed with this error, and `adopt` it from then on.

        Unless the refusal `is_certain`, that must succeed. Otherwise the error is raised.
        """
        package = self._module.partition(".")[0]
        reason = " ".join(f"{error.where}: {error.cause}".removeprefix(": ").split())
        original, results = None, []
        try:
            if originals.exists(self._module):
                opened = open_original()
                original, results = opened, [] if is_certain else [again(opened)]
        except Exception as second:
            error.add_note(printable(f"{package} fails too: {second}"))
        if original is None:
            if is_certain:
                self._record(NOWHERE, reason)
            raise error
        self._record(package, reason)
        _log(f"ranvier: {self._model} runs on {package} instead: {reason}")
        adopt(original)
        return results[0] if results else again(original)

    def _record(self, runtime: str, reason: str) -> None:
        if folder := os.environ.get(FOLDER_VARIABLE):
            line = json.dumps([self._key, time.time_ns(), self._model, runtime, reason])
            # A daemon may outlive the report, and its folder.
            with suppress(OSError), open(os.path.join(folder, str(os.getpid())), "a") as file:
                file.write(line + "\n")


def entries(folder: Path) -> Counter[Entry]:
    """Where each model ended up, in the order of opening, and how often it was opened."""
    records: list[list[str]] = []
    for path in folder.iterdir():
        # A process that was killed may have left half a line.
        records += map(json.loads, path.read_text().split("\n")[:-1])
    return Counter({key: Entry(*entry) for key, _, *entry in sorted(records)}.values())


def _log(message: str) -> None:
    with unforked:
        import logging

    logging.getLogger("ranvier").warning(printable(message).replace("\n", "\\n"))
