"""What a worker does with its inputs, and workers that are threads of this process."""

from __future__ import annotations

import io
import itertools
import tempfile
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO, NamedTuple

from ranvier.graph.errors import DataError, DeviceError, Error, InputError, ShapeError
from ranvier.graph.types import Array
from ranvier.runtime.compiled import CompiledModel
from ranvier.tools.batch.items import Item, Name, digest_of_row
from ranvier.tools.batch.journal import THE_INPUT, THIS_RUN
from ranvier.tools.batch.seals import Seal, digest_at, digest_in
from ranvier.tools.files import Stack
from ranvier.tools.media.answers import Answerer
from ranvier.tools.media.inputs import Reader, reading
from ranvier.tools.media.preparation import UnpreparedError
from ranvier.tools.media.running import Run, runs
from ranvier.tools.plain import to_json

# Past this size an input is read bit by bit, and the results of a recording wait on disk.
_MOST_BYTES_HELD = 1 << 20


class Outcome(NamedTuple):
    """`arrays` are a row's outputs, or the contents of the file that holds a file's.

    `fault` is empty unless the input failed.
    """

    name: Name
    source: Seal
    lines: IO[bytes]
    arrays: IO[bytes] | Sequence[Array] | None = None
    note: str = ""
    fault: str = ""

    def portable(self) -> Outcome:
        """With no open file in it."""
        arrays = self.arrays
        if arrays is not None and not isinstance(arrays, Sequence):
            arrays = _in_memory(arrays)
        return self._replace(lines=_in_memory(self.lines), arrays=arrays)


def failed(name: Name, source: Seal, cause: str, fault: str) -> Outcome:
    return Outcome(name, source, io.BytesIO(_line({"input": name, "error": cause})), fault=fault)


def seal_of(item: Item) -> Seal:
    """Take it before the input is used, so that a change meanwhile shows next time."""
    match item.content:
        case InputError():
            return Seal()
        case Path() as path:
            return Seal(item.stamp, digest_at(path))
        case bytes() as data:
            return Seal(item.stamp, digest_in(data))
        case row:
            return Seal(item.stamp, digest_of_row(row))


class _FailedError(Exception):
    """One input failed, and the rest go on. Its arguments are the cause and whose fault it is."""


class Task(NamedTuple):
    """All that a worker needs. It pickles, and the model then compiles for the worker.

    `scratch` is the folder for what does not fit in memory, if not the system's own.
    """

    compiled: CompiledModel
    reader: Reader
    answerer: Answerer
    keep_arrays: bool
    scratch: Path | None

    def run(self, items: Sequence[Item]) -> list[Outcome]:
        return list(map(self._one, items))

    def _one(self, item: Item) -> Outcome:
        # A small file is read once, for its digest and its decoder both.
        item = item.portable() if item.nbytes <= _MOST_BYTES_HELD else item
        source = seal_of(item)
        try:
            with closing(self._runs(item)) as found:
                first = next(found)
                if first.start is None or any(p.first_window for p in self.reader.preparations):
                    return self._whole(item.name, source, first)
                return self._windows(item.name, source, itertools.chain([first], found))
        except _FailedError as error:
            return failed(item.name, source, *error.args)

    def _whole(self, name: Name, source: Seal, run: Run) -> Outcome:
        outcome = Outcome(name, source, io.BytesIO(self._answer(name, run)), note=run.note)
        if not self.keep_arrays:
            return outcome
        if isinstance(name, int):
            return outcome._replace(arrays=run.outputs)
        with Stack() as stack:
            stack.add(run.outputs)
            stack.write(file := io.BytesIO(), self._names)
        return outcome._replace(arrays=file)

    def _windows(self, name: Name, source: Seal, windows: Iterator[Run]) -> Outcome:
        lines, note = self._spool(), ""
        with Stack(self.scratch) as stack:
            for run in windows:
                lines.write(self._answer(name, run, start=run.start, end=run.end))
                note = note or run.note
                try:
                    if self.keep_arrays:
                        stack.add(run.outputs)
                except InputError as error:
                    raise _FailedError(f"{error.cause}; see --no-arrays", THE_INPUT) from None
            arrays = self._spool() if self.keep_arrays else None
            if arrays:
                stack.write(arrays, self._names)
        return Outcome(name, source, lines, arrays, note)

    def _answer(self, name: Name, run: Run, **times: float | None) -> bytes:
        return _line({"input": name, **times, "top": self.answerer.best(run.outputs, run.frame)})

    def _runs(self, item: Item) -> Generator[Run]:
        try:
            match item.content:
                case InputError() as error:
                    raise _FailedError(error.cause, THIS_RUN)
                case Path() as path:
                    with reading(path) as file:
                        yield from runs(self.compiled, self.reader, file)
                case bytes() as data:
                    yield from runs(self.compiled, self.reader, io.BytesIO(data))
                case row:
                    yield from runs(self.compiled, self.reader, [row])
        except (DeviceError, UnpreparedError):
            raise  # The other inputs would fare no better.
        except Error as error:
            raise _FailedError(error.cause, _fault_behind(error)) from None
        except MemoryError:
            raise _FailedError("the memory ran out", THIS_RUN) from None

    @property
    def _names(self) -> list[str]:
        return [port.name for port in self.compiled.outputs]

    def _spool(self) -> IO[bytes]:
        folder = str(self.scratch) if self.scratch else None
        return tempfile.SpooledTemporaryFile(_MOST_BYTES_HELD, dir=folder)


def _fault_behind(error: Error) -> str:
    """A reader reports a failing disk, or a want of memory, as it does a damaged file."""
    behind = error.__context__
    is_the_system = isinstance(behind, MemoryError) or getattr(behind, "errno", None)
    is_the_input = isinstance(error, InputError | ShapeError | DataError) and not is_the_system
    return THE_INPUT if is_the_input else THIS_RUN


def _line(record: dict[str, object]) -> bytes:
    return to_json(record).encode() + b"\n"


def _in_memory(file: IO[bytes]) -> io.BytesIO:
    with file:
        file.seek(0)
        return io.BytesIO(file.read())


class Workers(NamedTuple):
    """`submit` starts on some items, and returns a function that waits for their outcomes."""

    submit: Callable[[Sequence[Item]], Callable[[], list[Outcome]]]
    size: Callable[[], int]


@contextmanager
def threads(task: Task, count: int) -> Iterator[Workers]:
    """Decoding, resizing and running all release the GIL, so threads use every core."""
    pool = ThreadPoolExecutor(count)
    try:
        yield Workers(lambda items: pool.submit(task.run, items).result, lambda: count)
    finally:
        pool.shutdown(cancel_futures=True)
