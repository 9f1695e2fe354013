"""The lines of results, and the ledger that vouches for them.

An input is finished once the ledger has an entry for it whose checksum is that of its lines. The
lines are written first, and either file is replaced only whole. So after a kill at any moment, or
an edit by hand, what does not match is simply done again.
"""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, NamedTuple

from ranvier.tools.batch.items import Name
from ranvier.tools.batch.seals import BLOCK_BYTES, Seal
from ranvier.tools.files import replacing

JOURNAL, LEDGER = "results.jsonl", ".ledger.jsonl"
# Whose fault a failure was. Otherwise it is the address of a cluster whose workers it killed.
THE_INPUT, THIS_RUN = "input", "run"
_OPENING = '{"input": '
_decode = json.JSONDecoder().raw_decode


class Block(NamedTuple):
    """The lines of one input."""

    offset: int
    length: int
    checksum: int
    failed: bool


class Entry(NamedTuple):
    """What an input was, and what was written for it. `fault` is empty unless it failed."""

    source: Seal
    arrays: Seal
    checksum: int
    fault: str


def blocks_in(path: Path) -> dict[Name, Block]:
    """In the order of the file. A line that is damaged or cut short belongs to no block."""
    blocks: dict[Name, Block] = {}
    offset = 0
    for line in _lines(path):
        try:
            text = line.decode()
            name, end = _decode(text, len(_OPENING))
        except (ValueError, RecursionError):
            name = None
        if _is_name(name) and text.startswith(_OPENING):
            block = blocks.pop(name, None)
            if block is None or block.offset + block.length != offset:
                block = Block(offset, 0, 0, text.startswith(', "error"', end))
            checksum = zlib.crc32(line, block.checksum)
            blocks[name] = Block(block.offset, block.length + len(line), checksum, block.failed)
        offset += len(line)
    return blocks


class Journal:
    def __init__(self, folder: Path) -> None:
        self.path, self._ledger = folder / JOURNAL, folder / LEDGER

    def entries(self) -> dict[Name, Entry]:
        found = {}
        for line in _lines(self._ledger):
            try:
                name, stamp, digest, own_stamp, own_digest, *rest = _decode(line.decode())[0]
                if _is_name(name):
                    found[name] = Entry(Seal(stamp, digest), Seal(own_stamp, own_digest), *rest)
            except (ValueError, TypeError, RecursionError):
                continue
        return found

    def append(self, results: Sequence[tuple[Name, IO[bytes], Entry]]) -> list[int]:
        """Add each input's lines and its entry. The result has the checksums of the lines."""
        checksums = []
        with self.path.open("ab") as journal:
            for _, lines, _ in results:
                lines.seek(0)
                checksum = 0
                while data := lines.read(BLOCK_BYTES):
                    checksum = zlib.crc32(data, checksum)
                    journal.write(data)
                checksums.append(checksum)
        with self._ledger.open("ab") as ledger:
            for (name, _, entry), checksum in zip(results, checksums, strict=True):
                ledger.write(_ledger_line(name, entry._replace(checksum=checksum)))
        return checksums

    def holds_only(self, blocks: Sequence[Block]) -> bool:
        """Whether the file is these blocks, in this order."""
        offset = 0
        for block in blocks:
            if block.offset != offset:
                return False
            offset += block.length
        return self.path.exists() and offset == self.path.stat().st_size

    def keep_lines(self, blocks: Sequence[Block]) -> None:
        self.path.touch()
        with replacing(self.path) as new, self.path.open("rb") as old:
            for offset, length, _, _ in blocks:
                old.seek(offset)
                for done in range(0, length, BLOCK_BYTES):
                    new.write(old.read(min(length - done, BLOCK_BYTES)))
            _sync(new)

    def keep_entries(self, entries: Mapping[Name, Entry]) -> None:
        with replacing(self._ledger) as file:
            file.writelines(_ledger_line(*pair) for pair in entries.items())
            _sync(file)

    def first_error(self) -> tuple[Name, str] | None:
        failures = (json.loads(line) for line in _lines(self.path) if b', "error": ' in line)
        return next(((record["input"], record["error"]) for record in failures), None)


def _sync(file: IO[bytes]) -> None:
    """A power cut must not leave an empty file in the place of a full one."""
    file.flush()
    os.fsync(file.fileno())


def _ledger_line(name: Name, entry: Entry) -> bytes:
    fields = [name, *entry.source, *entry.arrays, entry.checksum, entry.fault]
    # The break comes first, so that a line cut short by a kill spoils no other.
    return b"\n" + json.dumps(fields).encode()


def _lines(path: Path) -> Iterator[bytes]:
    if path.exists():
        with path.open("rb") as file:
            yield from file


def _is_name(name: object) -> bool:
    """Files are deleted by these names, so none may lead out of the folder."""
    if not isinstance(name, str):
        return type(name) is int and name >= 0
    is_inside = not os.path.isabs(name) and not (".." in name and ".." in Path(name).parts)
    return is_inside and "\0" not in name
