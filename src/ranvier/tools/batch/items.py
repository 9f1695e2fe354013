"""The inputs of a batch: files, or the rows of one large array."""

from __future__ import annotations

import glob
import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ranvier.graph.errors import InputError
from ranvier.graph.types import Array
from ranvier.tools.media.inputs import damage_to_arrays, reading

_WINDOW_BYTES = 1 << 23


class Item(NamedTuple):
    """A file, a row, a file's bytes, or why those could not be read."""

    name: str | int
    content: Path | Array | bytes | InputError

    def portable(self) -> Item:
        """For a worker that does not share this machine's disk."""
        if not isinstance(self.content, Path):
            return self
        try:
            with reading(self.content) as file:
                return Item(self.name, file.read())
        except InputError as error:
            return Item(self.name, error)

    @property
    def nbytes(self) -> int:
        if isinstance(self.content, Path):
            return os.path.getsize(self.content) if os.path.isfile(self.content) else 0
        return self.content.nbytes if isinstance(self.content, np.ndarray) else 0


class Files:
    """The files below a folder, those that match a pattern, or those that the shell matched.

    They are named from `root`. Hidden files and those below `ignored` are left out.
    """

    def __init__(self, inputs: Sequence[str], ignored: Path) -> None:
        matches = [_matches(given) for given in inputs]
        self.root = Path(os.path.commonpath([root for root, _ in matches]))
        if self.root.resolve() == ignored.resolve():
            raise InputError("the results would mix with the inputs", remedy="use another folder")
        files = _files_below([path for _, paths in matches for path in paths], ignored)
        self.names = sorted({os.path.relpath(path, self.root) for path in files})
        if any(name.startswith(f"..{os.sep}") for name in self.names):
            raise InputError("the pattern leaves its folder", remedy="put no .. after a wildcard")
        self.identity = str(self.root.resolve())

    def __len__(self) -> int:
        return len(self.names)

    def remaining(self, done: Iterable[str | int]) -> Iterator[Item]:
        finished = set(done)
        return (Item(name, self.root / name) for name in self.names if name not in finished)


class Rows:
    """The items along the first axis of a .npy file, named by their numbers."""

    def __init__(self, path: Path) -> None:
        self.path, status = path, path.stat()
        array = self._open()
        self.count = len(array) if array.ndim else 0
        self.window = max(_WINDOW_BYTES * self.count // max(array.nbytes, 1), 1)
        self.identity = f"{path.resolve()}, {status.st_size} bytes, changed {status.st_mtime_ns}"

    def __len__(self) -> int:
        return self.count

    def remaining(self, done: Iterable[str | int]) -> Iterator[Item]:
        # Rows are recorded in order, so counting them is enough.
        return self._read(sum(1 for _ in done))

    def _read(self, first: int) -> Iterator[Item]:
        for start in range(first, self.count, self.window):
            # Mapping the file anew for each window lets go of the pages that were read.
            rows = np.array(self._open()[start : start + self.window])
            yield from (Item(start + i, rows[i, ...]) for i in range(len(rows)))

    def _open(self) -> Array:
        with damage_to_arrays(self.path):
            array: Array = np.load(self.path, mmap_mode="r")
        return array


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
        elif not os.access(path, os.R_OK | os.X_OK):
            yield path  # It fails as an input, or its files would be missed in silence.
        elif (real := os.path.realpath(path)) not in entered:
            entered.add(real)
            pending += sorted(glob.glob(os.path.join(glob.escape(path), "*")))


def find(inputs: Sequence[str], output: Path) -> Files | Rows:
    first, *others = inputs
    is_array = not others and first.lower().endswith(".npy") and os.path.isfile(first)
    found = Rows(Path(first)) if is_array else Files(inputs, ignored=output)
    if not len(found):
        raise InputError(
            "there are no inputs here",
            where=first,
            remedy="give a folder, a pattern such as 'photos/*.jpg', or a .npy of rows",
        )
    return found
