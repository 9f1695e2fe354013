"""Opens a model's files, which may then be replaced or deleted.

A small file is read into memory. A large one stays on disk and is read a tensor at a time; a
mapping keeps it in being after its name has gone. If it is overwritten in place, the change is
noticed, so a later plan is refused rather than given other weights.

Where a mapping would keep the file from being replaced, none is kept. Far more is read into memory
there, and a file that is larger still has to be in its place whenever a new plan needs it.
"""

from __future__ import annotations

import mmap
import os
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import BinaryIO

import numpy as np

from ranvier.graph.errors import InputError, LimitError, ModelError
from ranvier.graph.files import LEAST_SLOWLY_HASHED, File, Span, digest_of
from ranvier.graph.interruptions import is_interruption
from ranvier.graph.limits import MAX_FILE_BYTES
from ranvier.native import cache
from ranvier.native.mapping import Mapping
from ranvier.native.memory import pages
from ranvier.native.systems import system
from ranvier.native.systems.base import Stamp
from ranvier.runtime.guard import out_of_memory

# The most bytes of one model's files that are kept in memory.
MOST_IN_MEMORY = 256 << 20 if system.mappings_lock_files else 8 << 20
_CHUNK = 1 << 18
# A second write within one tick of a file system's clock leaves the time of change as it was.
_FINE_TICK_NS, _COARSE_TICK_NS = 20_000_000, 2_000_000_000


def _stamp_of(stream: BinaryIO) -> Stamp:
    return system.stamp(stream.fileno())


def _is_settled(stamp: Stamp) -> bool:
    tick = _FINE_TICK_NS if stamp.changed % 10**9 else _COARSE_TICK_NS
    return time.time_ns() - stamp.changed > tick


def read(model: object) -> tuple[File, str]:
    """The model's file, and what errors call it."""
    try:
        if isinstance(model, str | os.PathLike):
            path = os.fsdecode(model)
            return open_file(path, MOST_IN_MEMORY), os.path.basename(path)
        if isinstance(model, bytes | bytearray | memoryview | mmap.mmap):
            return File(bytes(model)), "model"
    except MemoryError as error:
        raise out_of_memory("load", error) from error
    except ValueError as error:
        raise InputError(str(error), where="load", remedy="give an open buffer") from None
    raise InputError(
        f"a model cannot be loaded from a {type(model).__name__}",
        where="load",
        remedy="give a path, or the file's bytes",
    )


def open_file(path: str, most_in_memory: int) -> File:
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            kind = "a folder" if stat.S_ISDIR(status.st_mode) else "a device or a pipe"
            raise ModelError(f"this is {kind}", where=path, remedy="give the path of a model file")
        if status.st_size > MAX_FILE_BYTES:
            cause = f"the file has {status.st_size:,} bytes; the limit is {MAX_FILE_BYTES:,}"
            raise LimitError(cause, where=path)
        with open(system.open_to_read(path), "rb") as stream:
            kind_of_file = _Small if status.st_size <= max(most_in_memory, 0) else _Large
            # `abspath` would drop a ".." that follows a link.
            return kind_of_file(
                stream, path if os.path.isabs(path) else os.path.join(os.getcwd(), path)
            )
    except FileNotFoundError:
        raise ModelError("there is no such file", where=path, remedy="check the path") from None
    except (OSError, ValueError) as error:
        if is_interruption(error):
            raise
        raise ModelError(
            f"the file cannot be read: {getattr(error, 'strerror', None) or repr(error)}",
            where=path[:256],
            remedy="check the path and its permissions",
        ) from None


class _OnDisk(File):
    def open(self, path: str) -> File:
        kept = sum(file.size for file in (self, *self.neighbours.values()) if type(file) is _Small)
        return open_file(path, MOST_IN_MEMORY - kept)

    def _identify(
        self, stream: BinaryIO, stamp: Stamp, pieces: Iterable[bytes | memoryview]
    ) -> None:
        """Find the digest, which the cache may remember from when the file had this stamp."""
        key, is_settled = cache.key("digest", stamp), _is_settled(stamp)
        is_costly = self.size >= LEAST_SLOWLY_HASHED
        known = cache.load(key, "digest") if is_costly else None
        self.digest = known if isinstance(known, str) else digest_of(self.size, pieces)
        if _stamp_of(stream) != stamp:
            raise self._changed("while it was being read")
        if is_costly and is_settled and known is None:
            cache.store(key, "digest", os.path.basename(self.path or ""), self.digest)
        cache.hold(key, "digest", self)

    def _changed(self, when: str) -> ModelError:
        return ModelError(f"the file has changed {when}", where=self.path, remedy="load it again")


class _Small(_OnDisk):
    def __init__(self, stream: BinaryIO, path: str) -> None:
        stamp = _stamp_of(stream)
        super().__init__(stream.read(), path)
        self._identify(stream, stamp, [self._data])


class _Large(_OnDisk):
    def __init__(self, stream: BinaryIO, path: str) -> None:
        self._stamp = stamp = _stamp_of(stream)
        self._mapping = None if system.mappings_lock_files else Mapping(stream.fileno(), stamp.size)
        super().__init__(self._mapping.view if self._mapping else b"", path)
        self.size, self._location = stamp.size, path
        if not _is_settled(stamp) and stamp.changed % 10**9:
            time.sleep(_FINE_TICK_NS / 1e9)
        self._identify(stream, stamp, _chunks(stream))
        self._checked_without_name = 0.0

    def read(self, start: int, length: int) -> memoryview:
        data = np.empty(max(min(length, self.size - start), 0), np.uint8).data
        with self._unchanged() as stream:
            if stream is None:
                data[:] = self._data[start : start + length]
            else:
                stream.seek(start)
                stream.readinto(data)  # type: ignore[attr-defined]
        return data

    @contextmanager
    def skimmed(self) -> Iterator[memoryview]:
        with self._unchanged() as stream:
            yield Mapping(stream.fileno(), self.size).view if stream else self._data

    def without(self, spans: Iterable[Span]) -> memoryview:
        image, position = memoryview(pages(self.size)), 0
        for _, start, length in [*sorted(spans, key=lambda s: s.start), Span(self, self.size, 0)]:
            if position < start:
                image[position:start] = self.read(position, start - position)
            position = max(position, start + length)
        return image.toreadonly()

    @contextmanager
    def _unchanged(self) -> Iterator[BinaryIO | None]:
        """The file, or None if only the mapping is left of it. Raises if it has been written to."""
        stream = self._reopened()
        if stream is None:
            if self._mapping is None:
                raise self._changed("since the model was loaded")
            self._check_mapping(self._mapping)
            yield None
            self._mapping.put_back()
            return
        with stream:
            # A touch, a new link or new permissions change the stamp too.
            if (stamp := _stamp_of(stream)) != self._stamp:
                if stamp.size != self.size or digest_of(self.size, _chunks(stream)) != self.digest:
                    raise self._changed("since the model was loaded")
                self._stamp = stamp
            yield stream
            if _stamp_of(stream)[:4] != stamp[:4]:
                raise self._changed("since the model was loaded")

    def _reopened(self) -> BinaryIO | None:
        try:
            if os.stat(self._location).st_ino != self._stamp.inode:
                return None
            stream = open(system.open_to_read(self._location), "rb")  # noqa: SIM115
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return None
        if _stamp_of(stream)[:2] == self._stamp[:2]:
            return stream
        stream.close()
        return None

    def _check_mapping(self, mapping: Mapping) -> None:
        """A file without a name has no stamp to ask for, so each burst of reads hashes it anew."""
        is_checked = time.monotonic() < self._checked_without_name
        if not mapping.is_whole() or not (is_checked or self._is_unchanged(mapping)):
            raise self._changed("since the model was loaded")
        self._checked_without_name = time.monotonic() + 1

    def _is_unchanged(self, mapping: Mapping) -> bool:
        def chunks() -> Iterator[memoryview]:
            for start in range(0, self.size, 128 * _CHUNK):
                yield self._data[start : start + 128 * _CHUNK]
                mapping.put_back()

        return digest_of(self.size, chunks()) == self.digest


def _chunks(stream: BinaryIO) -> Iterator[memoryview]:
    """Each is overwritten by the next."""
    chunk = memoryview(bytearray(_CHUNK))
    stream.seek(0)
    while length := stream.readinto(chunk):  # type: ignore[attr-defined]
        yield chunk[:length]
