"""The inputs of a batch: files, or the rows of one large array."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ranvier.graph.errors import InputError
from ranvier.graph.types import Array
from ranvier.tools.inputs import damage_to_arrays

_WINDOW_BYTES = 1 << 23


class Item(NamedTuple):
    """A file's bytes, a row, or why it could not be read. Workers need no shared disk."""

    name: str | int
    content: bytes | Array | InputError

    @property
    def nbytes(self) -> int:
        if isinstance(self.content, InputError):
            return 0
        return len(self.content) if isinstance(self.content, bytes) else self.content.nbytes


class Files:
    """The files below a folder, or those that match a pattern, less hidden ones and `ignored`."""

    def __init__(self, pattern: str, ignored: Path) -> None:
        if os.path.isdir(pattern):
            self.root, pattern = Path(pattern), "**"
        elif os.path.exists(pattern):
            self.root, pattern = Path(pattern).parent, glob.escape(Path(pattern).name)
        else:
            parts = Path(pattern).parts
            fixed = next((i for i, part in enumerate(parts) if glob.has_magic(part)), 0)
            self.root, pattern = Path(*parts[:fixed]), str(Path(*parts[fixed:]))
        self.root, ignored = self.root.resolve(), ignored.resolve()
        if self.root == ignored:
            raise InputError("the results would mix with the inputs", remedy="use another folder")
        own = f"{ignored}{os.sep}"
        paths = (
            f"{self.root}{os.sep}{name}"
            for name in glob.iglob(pattern, root_dir=self.root, recursive=True)
        )
        # A link that leads nowhere is an input that fails, but a folder or a pipe is no input.
        files = (p for p in paths if os.path.isfile(p) or not os.path.exists(p))
        self.names = sorted({os.path.relpath(p, self.root) for p in files if not p.startswith(own)})
        if any(name.startswith(f"..{os.sep}") for name in self.names):
            raise InputError("the pattern leaves its folder", remedy="put no .. after a wildcard")
        self.identity = str(self.root)

    def __len__(self) -> int:
        return len(self.names)

    def remaining(self, done: Iterable[str | int]) -> Iterator[Item]:
        finished = set(done)
        return (self._read(name) for name in self.names if name not in finished)

    def _read(self, name: str) -> Item:
        try:
            return Item(name, (self.root / name).read_bytes())
        except OSError as error:
            return Item(name, InputError(str(error.strerror)))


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
        with damage_to_arrays():
            array: Array = np.load(self.path, mmap_mode="r")
        return array


def find(inputs: str, output: Path) -> Files | Rows:
    is_array = inputs.lower().endswith(".npy") and os.path.isfile(inputs)
    found = Rows(Path(inputs)) if is_array else Files(inputs, ignored=output)
    if not len(found):
        raise InputError(
            "there are no inputs here",
            where=inputs,
            remedy="give a folder, a pattern in quotes such as 'photos/*.jpg', or a .npy of rows",
        )
    return found
