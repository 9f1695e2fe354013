"""A model in a file. If the cache knows its contents, it is not parsed until it must be lowered.

The file is read once, and may then be overwritten or deleted. So that its bytes need not stay in
memory, the cache keeps a copy, which a loaded model holds open.
"""

from __future__ import annotations

import mmap
import os
import stat
import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

from ranvier.graph.errors import InputError, LimitError, ModelError
from ranvier.graph.limits import MAX_FILE_BYTES
from ranvier.graph.origin import Origin
from ranvier.graph.source import Argument, Conventions, Port, Source, conventions_of
from ranvier.native import cache
from ranvier.runtime.guard import guarded, out_of_memory
from ranvier.runtime.locks import ForkSafeLock

if TYPE_CHECKING:
    from ranvier.graph.ir import Graph

# A smaller file stays in memory, which costs less than a file descriptor.
_LEAST_COPIED = 1 << 19

Stamp = tuple[str, int, int]


class Summary(NamedTuple):
    """What can be asked of a model without parsing it."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    operators: tuple[Origin, ...]
    metadata: dict[str, Any]
    conventions: Conventions
    # The path, size and time of each other file that the model reads, and the model's own folder.
    external: tuple[Stamp, ...]
    folder: str
    inferred: tuple[Port, ...] | None = None


def read(model: object) -> tuple[bytes, str, Path | None]:
    """The model's bytes, what errors call it, and its path."""
    try:
        return _read(model)
    except MemoryError as error:
        raise out_of_memory("load") from error


def _read(model: object) -> tuple[bytes, str, Path | None]:
    if isinstance(model, bytes | bytearray | memoryview | mmap.mmap):
        try:
            return bytes(model), "model", None
        except ValueError as error:
            raise InputError(str(error), where="load", remedy="give an open buffer") from None
    if not isinstance(model, str | os.PathLike):
        raise InputError(
            f"a model cannot be loaded from a {type(model).__name__}",
            where="load",
            remedy="give a path, or the file's bytes",
        )
    path = Path(os.fsdecode(model))
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            kind = "a folder" if stat.S_ISDIR(status.st_mode) else "a device or a pipe"
            raise ModelError(f"this is {kind}", where=path, remedy="give the path of a model file")
        if status.st_size > MAX_FILE_BYTES:
            cause = f"the file has {status.st_size:,} bytes; the limit is {MAX_FILE_BYTES:,}"
            raise LimitError(cause, where=path)
        return path.read_bytes(), path.name, path.absolute()
    except FileNotFoundError:
        raise ModelError("there is no such file", where=path, remedy="check the path") from None
    except (OSError, ValueError) as error:
        raise ModelError(
            f"the file cannot be read: {getattr(error, 'strerror', None) or repr(error)}",
            where=str(path)[:256],
            remedy="check the path and its permissions",
        ) from None


class FileSource:
    """A `Source` that answers from its summary for as long as it can."""

    def __init__(
        self,
        data: bytes,
        name: str,
        path: Path | None,
        signature: str | None,
        opened: Source | None = None,
    ) -> None:
        self.name, self._path, self._signature = name, path, signature
        self._digest = cache.digest(data)
        self._key = cache.key(self._digest, name, signature)
        self._data: bytes | None = data
        self._copy: BinaryIO | None = None
        self._opened, self._lock = opened, ForkSafeLock()
        self._folder = str(path.parent) if path else ""
        known = self._recall() if opened is None else None
        self.is_remembered = known is not None
        self.summary = known or self._summarize()
        # Bytes that came from no file are the only original there is, so they stay.
        self._needs_copy = path is not None and len(data) >= _LEAST_COPIED
        if known and self._needs_copy and (copy := cache.open_entry(self._digest, "model")):
            self._copy, self._data, self._needs_copy = copy, None, False
            weakref.finalize(self, copy.close)
        self.inputs, self.outputs, self.operators = self.summary[:3]
        self.conventions, self.is_on_disk = self.summary.conventions, path is not None
        self.fingerprint = cache.key(self._key, self.summary.external)

    @property
    def opened(self) -> Source:
        with self._lock:
            if self._opened is None:
                if not self._describes_us(self.summary):
                    raise self._changed("a file that it refers to")
                self._opened = self._open()
            return self._opened

    def lower(self, arguments: Sequence[Argument | None]) -> Graph:
        return self.opened.lower(arguments)

    def remember(self, inferred: tuple[Port, ...] | None) -> None:
        """Leave in the cache what the next load needs to skip parsing."""
        if self._needs_copy and self._data:
            self._needs_copy = False
            cache.write_entry(self._digest, "model", self.name, [memoryview(self._data)])
        if self.is_on_disk and (not self.is_remembered or inferred != self.summary.inferred):
            self.summary, self.is_remembered = self.summary._replace(inferred=inferred), True
            cache.store(self._key, "summary", self.name, self.summary)

    def _recall(self) -> Summary | None:
        summary = cache.load(self._key, "summary")
        return summary if isinstance(summary, Summary) and self._describes_us(summary) else None

    def _open(self) -> Source:
        from ranvier.formats import open_source

        with guarded(self.name):
            return open_source(self._bytes(), self.name, self._path, self._signature)

    def _summarize(self) -> Summary:
        source = self._opened = self._opened or self._open()
        with guarded(self.name):
            return Summary(
                tuple(source.inputs),
                tuple(source.outputs),
                tuple(source.operators),
                getattr(source, "metadata", {}),
                conventions_of(source),
                _stamps(getattr(source, "external_files", ())),
                self._folder,
            )

    def _describes_us(self, summary: Summary) -> bool:
        if not summary.external:
            return True
        stamps = _stamps(Path(path) for path, _, _ in summary.external)
        return (summary.folder, summary.external) == (self._folder, stamps)

    def _bytes(self) -> bytes:
        if self._data is None and self._copy:
            with suppress(OSError, ValueError):
                (part,) = cache.read_parts(self._copy, self._digest)
                self._data = bytes(part)
        if self._data is None:
            # The copy is damaged, but the original may still be there.
            cache.discard(self._digest, "model")
            self._needs_copy = True
            with suppress(ModelError):
                data = read(self._path)[0] if self._path else b""
                self._data = data if cache.digest(data) == self._digest else None
        if self._data is None:
            raise self._changed("the file, and also the cache's copy of it,")
        return self._data

    def _changed(self, what: str) -> ModelError:
        cause = f"{what} has changed since the model was loaded"
        return ModelError(cause, where=self.name, remedy="load the model again")

    def __reduce__(self) -> tuple[Any, ...]:
        # The receiver may not have the other files, but the opened source has read them.
        opened = self.opened if self.summary.external else None
        return FileSource, (self._bytes(), self.name, self._path, self._signature, opened)


def _stamps(paths: Iterable[Path]) -> tuple[Stamp, ...]:
    stamps = []
    for path in paths:
        try:
            status = path.stat()
            stamps.append((str(path), status.st_size, status.st_mtime_ns))
        except OSError:
            stamps.append((str(path), -1, -1))
    return tuple(stamps)
