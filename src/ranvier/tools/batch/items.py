"""The inputs of a batch: files, or the rows of one large array."""

from __future__ import annotations

import glob
import os
from collections import deque
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ranvier.graph.errors import InputError
from ranvier.graph.types import Array
from ranvier.tools.batch.seals import Seal, digest_at, digest_in, stamp_from, stamp_of, status_of
from ranvier.tools.media.inputs import damage_to_arrays, reading

_WINDOW_BYTES = 1 << 23

Name = str | int


class Item(NamedTuple):
    """A file, a row, a file's bytes, or why those could not be read."""

    name: Name
    content: Path | Array | bytes | InputError
    stamp: str
    nbytes: int

    def portable(self) -> Item:
        """For a worker that does not share this machine's disk."""
        if not isinstance(self.content, Path):
            return self
        try:
            with reading(self.content) as file:
                return self._replace(content=file.read())
        except InputError as error:
            return self._replace(content=error, stamp="")


class Files:
    """The files below a folder, those that match a pattern, or those that the shell matched.

    They are named from `source`. Hidden files and those below `ignored` are left out.
    """

    def __init__(self, inputs: Sequence[str], ignored: Path) -> None:
        matches = [_matches(given) for given in inputs]
        root = os.path.commonpath([root for root, _ in matches])
        self.source = Path(root).resolve()
        if self.source == ignored.resolve():
            raise InputError("the results would mix with the inputs", remedy="use another folder")
        self._prefix = os.path.join(root, "")
        paths = [os.path.normpath(path) for _, paths in matches for path in paths]
        if not all(os.path.join(path, "").startswith(self._prefix) for path in paths):
            raise InputError("the pattern leaves its folder", remedy="put no .. after a wildcard")
        found = {path.removeprefix(self._prefix) for path in _files_below(paths, ignored)}
        # With slashes, so that the results are the same on every system.
        self.names: Sequence[str] = sorted(name.replace(os.sep, "/") for name in found)

    def include(self, names: Iterable[Name]) -> None:
        """Add those of an earlier run's inputs that are still there, though not named now."""
        known = set(self.names)
        others = (name for name in names if name not in known and isinstance(name, str))
        self.names = sorted(known.union(filter(self._is_there, others)))

    def unchanged(self, seals: Mapping[Name, Seal]) -> Iterator[tuple[Name, Seal]]:
        """The inputs that are what their seals say, and their seals as of now."""
        for name in self.names:
            path = self._prefix + name
            if name in seals and (seal := seals[name].renewed(path, stamp_of(path))):
                yield name, seal

    def are_like(self, source: Path, names: Container[Name]) -> int:
        """How many of these files are here as well, and no different if both can be read."""
        shared = (name for name in self.names if name in names)
        return sum(digest_at(source / n) in ("", digest_at(self._prefix + n)) for n in shared)

    def remaining(self, done: Container[Name]) -> Iterator[Item]:
        for name in self.names:
            if name not in done:
                path = self._prefix + name
                status = status_of(path)
                yield Item(name, Path(path), stamp_from(status), status.size if status else 0)

    def _is_there(self, name: str) -> bool:
        try:
            os.lstat(self._prefix + name)
        except (FileNotFoundError, NotADirectoryError):
            return False
        except OSError as error:
            # Taking it for gone would drop its results.
            cause = f"an earlier input cannot be checked: {error.strerror}"
            raise InputError(cause, where=self._prefix + name, remedy="make it readable") from None
        return os.path.isfile(self._prefix + name)


class Rows:
    """The items along the first axis of a .npy file, named by their numbers."""

    def __init__(self, path: Path) -> None:
        self.source, self._stamp = path.resolve(), stamp_of(path)
        array = self._open()
        self.names = range(len(array) if array.ndim else 0)
        self._window = max(_WINDOW_BYTES * len(self.names) // max(array.nbytes, 1), 1)

    def include(self, names: Iterable[Name]) -> None:
        """Every row is an input already."""

    def unchanged(self, seals: Mapping[Name, Seal]) -> Iterator[tuple[Name, Seal]]:
        doubtful = []
        for number in self.names:
            if self._stamp and number in seals and seals[number].stamp == self._stamp:
                yield number, seals[number]
            elif number in seals:
                doubtful.append(number)
        for number, row in self._read(doubtful):
            if seals[number].digest == digest_of_row(row):
                yield number, seals[number]._replace(stamp=self._stamp)

    def are_like(self, source: Path, names: Container[Name]) -> int:
        is_like = digest_at(source) in ("", digest_at(self.source))
        return sum(number in names for number in self.names) if is_like else 0

    def remaining(self, done: Container[Name]) -> Iterator[Item]:
        rows = self._read(number for number in self.names if number not in done)
        return (Item(number, row, self._stamp, row.nbytes) for number, row in rows)

    def _read(self, numbers: Iterable[int]) -> Iterator[tuple[int, Array]]:
        start = end = 0
        for number in numbers:
            if number >= end:
                # Mapping the file anew for each window lets go of the pages that were read.
                start, end = number, min(number + self._window, len(self.names))
                rows = np.array(self._open()[start:end])
                if len(rows) < end - start:
                    cause = "the array shrank while it was read"
                    raise InputError(cause, where=self.source, remedy="run again")
            yield number, rows[number - start, ...]

    def _open(self) -> Array:
        with damage_to_arrays(self.source):
            array: Array = np.load(self.source, mmap_mode="r")
        return array


Inputs = Files | Rows


def digest_of_row(row: Array) -> str:
    return digest_in(f"{row.dtype.str}{row.shape}".encode() + row.tobytes())


def _matches(given: str) -> tuple[str, list[str]]:
    """The folder that names start from, and the paths that an argument stands for."""
    path = os.path.abspath(given)
    if os.path.lexists(path):
        return path if os.path.isdir(path) else os.path.dirname(path), [path]
    parts = Path(given).parts
    fixed = next((i for i, part in enumerate(parts) if glob.escape(part) != part), None)
    if fixed is None:
        raise InputError("there is no such file or folder", where=given, remedy="check the path")
    root = os.path.abspath(Path(*parts[:fixed]))
    names = glob.iglob(os.path.join(*parts[fixed:]), root_dir=root, recursive=True)
    return root, [os.path.join(root, name) for name in names]


def _files_below(paths: list[str], ignored: Path) -> Iterator[str]:
    """Links to folders are followed, but no folder is entered twice."""
    own = os.path.join(os.path.abspath(ignored), "")
    entered, pending = {os.path.realpath(ignored)}, deque(paths)
    while pending:
        path = pending.popleft()
        if path.startswith(own):
            continue
        if not os.path.isdir(path):
            # A link that leads nowhere is an input that fails, but a pipe is no input.
            if os.path.isfile(path) or not os.path.exists(path):
                yield path
        elif (real := os.path.realpath(path)) not in entered:
            entered.add(real)
            try:
                entries = [entry for entry in os.scandir(path) if not entry.name.startswith(".")]
            except OSError:
                yield path  # It fails as an input, or its files would be missed in silence.
                continue
            yield from (entry.path for entry in entries if entry.is_file(follow_symlinks=False))
            pending += sorted(e.path for e in entries if not e.is_file(follow_symlinks=False))


def find(inputs: Sequence[str], output: Path) -> Inputs:
    first, *others = inputs
    is_array = not others and first.lower().endswith(".npy") and os.path.isfile(first)
    found = Rows(Path(first)) if is_array else Files(inputs, ignored=output)
    if not found.names:
        raise InputError(
            "there are no inputs here",
            where=first,
            remedy="give a folder, a pattern such as 'photos/*.jpg', or a .npy of rows",
        )
    return found
