"""The folder of results: which of them still hold, and adding the rest.

What no longer holds leaves the folder before anything new enters, so it never has two answers for
one input. Version 1 did not record what its inputs were, so none of its results can be trusted.
They are set aside whole until every input has run again.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import filelock

from ranvier.graph.errors import InputError
from ranvier.tools.batch.arrays import ARRAYS, ArrayFiles, ArrayStacks, MisfitError
from ranvier.tools.batch.items import Inputs, Name, Rows
from ranvier.tools.batch.journal import JOURNAL, THIS_RUN, Block, Entry, Journal, blocks_in
from ranvier.tools.batch.record import JOB, PREPARATION, Record, read_record
from ranvier.tools.batch.seals import Seal
from ranvier.tools.batch.table import TABLE, write_table
from ranvier.tools.batch.work import Outcome, failed
from ranvier.tools.files import remedy_for

OLD_JOURNAL = "results.v1.jsonl"


class Failure(NamedTuple):
    input: Name
    error: str


@contextmanager
def claim(folder: Path, inputs: Inputs, outputs: int) -> Iterator[Store]:
    """The folder, which no other batch can write to meanwhile."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder / ".lock", timeout=0):
            arrays: ArrayFiles | ArrayStacks = ArrayFiles(folder, outputs)
            if isinstance(inputs, Rows):
                arrays = ArrayStacks(folder, outputs, len(inputs.names))
            with closing(arrays):
                yield Store(folder, inputs, arrays)
    except filelock.Timeout:
        raise _refusal(folder, "another batch is writing here", "wait for it to end") from None
    except OSError as error:
        cause = f"the results cannot be written: {error.strerror}"
        raise _refusal(folder, cause, remedy_for(error, "")) from None


class Store:
    """`earlier` is the record that the folder had.

    `dropped` counts the inputs that are gone, and `redone` those whose results no longer held.
    `rechecked` counts those of version 1, and `confirmed` those of them that came out the same.
    """

    _record: Record

    def __init__(self, folder: Path, inputs: Inputs, arrays: ArrayFiles | ArrayStacks) -> None:
        self._folder, self._inputs, self._arrays = folder, inputs, arrays
        self._journal = Journal(folder)
        is_used = any((folder / name).exists() for name in (JOB, JOURNAL, TABLE, ARRAYS))
        self.earlier = read_record(folder) if is_used else None
        self._blocks = blocks_in(self._journal.path)
        self._old: dict[Name, Block] = {}
        if self.earlier and self.earlier.upgrading:
            self._old = blocks_in(folder / OLD_JOURNAL)
            if not (folder / OLD_JOURNAL).exists():
                self._old, self._blocks = self._blocks, {}
        listed = (*self._old.items(), *self._blocks.items())
        self._answered = {name for name, block in listed if not block.failed}
        self.holds_only_failures = bool(listed) and not self._answered
        self.finished = self.failed = self.dropped = self.redone = 0
        self.rechecked = self.confirmed = 0
        self._is_in_order = True

    def resume(self, terms: dict[str, Any], lasting: Sequence[str], inherits: bool) -> set[Name]:
        """Make the folder this job's. The result names the inputs that are finished.

        A failure stands only if its fault is among the `lasting`.
        """
        earlier = self.earlier
        changed = earlier.differences(terms) if earlier else []
        if earlier and earlier.is_old and not inherits:
            changed.append(PREPARATION)
        self._expect_same_job(changed)
        self._inputs.include(self._answered)
        entries = self._journal.entries()
        unchanged = dict(self._inputs.unchanged({n: entry.source for n, entry in entries.items()}))
        self._expect_same_source(entries, unchanged)
        valid = {} if changed else dict(self._valid(entries, unchanged, lasting, terms["--arrays"]))
        if valid != entries:
            self._journal.keep_entries(valid)
        self._record = Record(str(self._inputs.source), terms)
        if earlier:
            inherited = earlier.inherited if inherits else None
            self._record = self._record._replace(inherited=inherited, upgrading=earlier.upgrading)
        if self._record != earlier:
            self._record.write(self._folder)
        if self._record.upgrading and not (self._folder / OLD_JOURNAL).exists():
            self._journal.path.touch()
            self._journal.path.replace(self._folder / OLD_JOURNAL)
        self._keep_only(valid, [name for name in entries | self._blocks if name not in valid])
        return set(valid)

    def add(self, outcomes: Sequence[Outcome]) -> None:
        results = list(map(self._saved, outcomes))
        self._arrays.flush()
        for (name, lines, entry), checksum in zip(
            results, self._journal.append(results), strict=True
        ):
            lines.close()
            self.finished += 1
            self.failed += bool(entry.fault)
            if name in self._old:
                self.rechecked += 1
                self.confirmed += checksum == self._old[name].checksum

    def stop_unprepared(self) -> None:
        self._record._replace(unprepared=True).write(self._folder)

    def finish(self, *, with_table: bool) -> None:
        if not self._is_in_order or self._record.upgrading:
            blocks = blocks_in(self._journal.path)
            ordered = [blocks[name] for name in self._inputs.names]
            if not self._journal.holds_only(ordered):
                self._journal.keep_lines(ordered)
            if self._record.upgrading:
                self._end_upgrade(blocks)
        if with_table:
            write_table(self._journal.path, self._folder / TABLE)
        else:
            (self._folder / TABLE).unlink(missing_ok=True)

    @property
    def first_failure(self) -> Failure | None:
        found = self._journal.first_error() if self.failed else None
        return Failure(*found) if found else None

    def _expect_same_job(self, changed: list[str]) -> None:
        """A job that gave no answer, or that lacked its preparation, may be corrected."""
        is_completed = changed == [PREPARATION] and self.earlier and self.earlier.unprepared
        if changed and self._answered and not is_completed:
            cause = f"the folder has the results of a batch with another {' and '.join(changed)}"
            raise _refusal(self._folder, cause, "give the same arguments to resume it")

    def _expect_same_source(
        self, entries: Mapping[Name, Entry], unchanged: Mapping[Name, Seal]
    ) -> None:
        """A slip in the arguments must not pass for a moved folder, and cost the results."""
        if self.earlier is None or self.earlier.source == str(self._inputs.source):
            return
        alike = len(self._answered & unchanged.keys())
        if unrecorded := self._answered - entries.keys():
            alike += self._inputs.are_like(Path(self.earlier.source), unrecorded)
        if 2 * alike < len(self._answered):
            cause = f"the folder has the results for other inputs, from {self.earlier.source}"
            raise _refusal(self._folder, cause, "give those to resume it")

    def _valid(
        self,
        entries: Mapping[Name, Entry],
        unchanged: Mapping[Name, Seal],
        lasting: Sequence[str],
        with_arrays: bool,
    ) -> Iterator[tuple[Name, Entry]]:
        for name, source in unchanged.items():
            _, arrays, checksum, fault = entries[name]
            if name not in self._blocks or self._blocks[name].checksum != checksum:
                continue
            if fault and fault not in lasting:
                continue
            if seal := self._arrays.renewed(name, arrays) if with_arrays and not fault else arrays:
                yield name, Entry(source, seal, checksum, fault)

    def _keep_only(self, valid: Mapping[Name, Entry], invalid: Sequence[Name]) -> None:
        names = self._inputs.names
        self.finished, self.failed = len(valid), sum(bool(e.fault) for e in valid.values())
        self.redone = len(set(invalid).intersection(names)) if invalid else 0
        self.dropped = len(invalid) - self.redone
        if invalid or len(valid) < len(names):
            (self._folder / TABLE).unlink(missing_ok=True)
        if self.finished == self.failed and not self._old:
            self._arrays.clear()
        self._arrays.drop(name for name in invalid if name not in self._old)
        kept = [self._blocks[name] for name in valid]
        if not self._journal.holds_only(kept):
            self._journal.keep_lines(kept)
        self._is_in_order = list(valid) == list(names[: len(valid)])
        self._blocks = {}

    def _saved(self, outcome: Outcome) -> tuple[Name, IO[bytes], Entry]:
        """Write the input's arrays. Its lines and its entry come after those."""
        seal = Seal()
        try:
            if outcome.arrays is not None:
                seal = self._arrays.save(outcome.name, outcome.arrays)
        except MisfitError as error:
            outcome = failed(outcome.name, outcome.source, str(error), THIS_RUN)
        if outcome.fault:
            self._arrays.drop([outcome.name])
        return outcome.name, outcome.lines, Entry(outcome.source, seal, 0, outcome.fault)

    def _end_upgrade(self, blocks: Mapping[Name, Block]) -> None:
        """The old lines stay only if they hold an answer that the new ones do not."""
        gone = [name for name in self._old if name not in blocks]
        self._arrays.drop(gone)
        self.dropped += len(gone)
        self._record._replace(upgrading=False).write(self._folder)
        answers = {(name, block.checksum) for name, block in self._old.items() if not block.failed}
        if answers <= {(name, block.checksum) for name, block in blocks.items()}:
            (self._folder / OLD_JOURNAL).unlink()


def _refusal(folder: Path, cause: str, remedy: str = "") -> InputError:
    remedy = f"{remedy}, or give another --output" if remedy else "give another --output"
    return InputError(cause, where=folder, remedy=remedy)
