"""Tells whether a file is still what it was, mostly without reading it."""

from __future__ import annotations

import hashlib
import time
from pathlib import Path
from typing import IO, NamedTuple

from ranvier.native.systems import system
from ranvier.native.systems.base import Stamp

# The coarsest clock that a file system keeps. Within one tick a file can change unnoticed.
_TICK_NS = 2_000_000_000
BLOCK_BYTES = 1 << 16


class Seal(NamedTuple):
    """`stamp` is what the file system says of a file, and `digest` is of its contents.

    Either is empty if unknown, and then matches nothing.
    """

    stamp: str = ""
    digest: str = ""

    def renewed(self, path: str | Path, stamp: str) -> Seal | None:
        """The seal under the file's present stamp, or None if the contents have changed."""
        if stamp and stamp == self.stamp:
            return self
        return Seal(stamp, self.digest) if self.digest and self.digest == digest_at(path) else None


def stamp_of(path: str | Path, *, is_ours: bool = False) -> str:
    """Take it before reading the file. No program can set the time of the last change of status,
    so a copy that keeps the size and the date has another stamp."""
    return stamp_from(status_of(path), is_ours=is_ours)


def status_of(path: str | Path) -> Stamp | None:
    try:
        return system.stamp(path)
    except OSError:
        return None


def stamp_from(status: Stamp | None, *, is_ours: bool = False) -> str:
    if status is None:
        return ""
    if not is_ours and abs(time.time_ns() - status.changed) < _TICK_NS:
        return ""
    return f"{status.size} {status.modified} {status.changed} {status.inode}"


def digest_of(file: IO[bytes], copy: IO[bytes] | None = None) -> str:
    """Of the whole file, which is also written to `copy`."""
    file.seek(0)
    digest = hashlib.sha256()
    while block := file.read(BLOCK_BYTES):
        digest.update(block)
        if copy:
            copy.write(block)
    return digest.hexdigest()


def digest_at(path: str | Path) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return digest_of(file)
    except OSError:
        return ""


def digest_in(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
