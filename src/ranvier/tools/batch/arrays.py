"""The outputs themselves: a file for each input file, or a stack of rows for each output."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.lib.format import open_memmap

from ranvier.graph.errors import InputError
from ranvier.graph.types import Array, DType
from ranvier.tools.batch.items import Name
from ranvier.tools.batch.seals import BLOCK_BYTES, Seal, digest_in, digest_of, stamp_of
from ranvier.tools.files import replacing, storable
from ranvier.tools.media.inputs import damage_to_arrays

ARRAYS = "arrays"
_LONGEST_NAME, _PARTIAL = 255, ".partial"


class MisfitError(Exception):
    """One input's outputs do not fit in with the rest."""


class ArrayFiles:
    def __init__(self, folder: Path, outputs: int) -> None:
        self._prefix = os.path.join(folder, ARRAYS, "")
        self._suffix = ".npy" if outputs == 1 else ".npz"
        self._made: set[str] = set()

    def renewed(self, name: Name, seal: Seal) -> Seal | None:
        """The seal as of now, or None if the arrays are lost or altered."""
        path = self._path(name)
        return seal.renewed(path, stamp_of(path, is_ours=True))

    def save(self, name: Name, contents: IO[bytes] | Sequence[Array]) -> Seal:
        assert not isinstance(contents, Sequence)
        path = self._path(name)
        folder, own_name = os.path.split(path)
        if len(os.fsencode(own_name)) > _LONGEST_NAME:
            raise MisfitError("the name is too long to save arrays under")
        # Each call to the system hands the GIL to a worker, so this makes fewer than `replacing`.
        partial = os.path.join(folder, _PARTIAL)
        try:
            if folder not in self._made:
                os.makedirs(folder, exist_ok=True)
                self._made.add(folder)
            with open(partial, "wb", BLOCK_BYTES) as file:
                digest = digest_of(contents, copy=file)
            os.replace(partial, path)
        except (FileExistsError, NotADirectoryError, IsADirectoryError):
            raise MisfitError("another input's arrays are in the way of this one's") from None
        return Seal(stamp_of(path, is_ours=True), digest)

    def drop(self, names: Iterable[Name]) -> None:
        for name in names:
            path = self._path(name)
            if os.path.isfile(path):
                os.unlink(path)
                self._made.clear()
                with suppress(OSError):
                    # This stops at the first folder that holds anything, as the output folder does.
                    os.removedirs(os.path.dirname(path))

    def clear(self) -> None:
        """Each file stands alone, so none constrains those to come."""

    def flush(self) -> None:
        """Nothing waits to be written."""

    def close(self) -> None:
        """No file stays open."""

    def _path(self, name: Name) -> str:
        return f"{self._prefix}{name}{self._suffix}"


class _Stack(NamedTuple):
    """An open .npy file, where its rows begin, how many it has, and the type of one."""

    file: IO[bytes]
    offset: int
    rows: int
    shape: tuple[int, ...]
    dtype: DType
    row_bytes: int

    def at(self, row: int) -> IO[bytes]:
        self.file.seek(self.offset + row * self.row_bytes)
        return self.file


class ArrayStacks:
    """A row that failed, or has not run yet, holds zeros."""

    def __init__(self, folder: Path, outputs: int, rows: int) -> None:
        self._paths = [folder / ARRAYS / f"output_{position}.npy" for position in range(outputs)]
        self._rows = rows
        self._stacks: dict[Path, _Stack] = {}
        for path in self._paths:
            with suppress(InputError):  # It is lost, so its rows will run again.
                self._stacks[path] = _opened(path)

    def renewed(self, name: Name, seal: Seal) -> Seal | None:
        stacks = self._stacks.values()
        if len(stacks) < len(self._paths) or any(int(name) >= stack.rows for stack in stacks):
            return None
        parts = (self._stacks[path] for path in self._paths)
        stored = b"".join(stack.at(int(name)).read(stack.row_bytes) for stack in parts)
        return seal if digest_in(stored) == seal.digest else None

    def save(self, name: Name, contents: IO[bytes] | Sequence[Array]) -> Seal:
        assert isinstance(contents, Sequence)
        stored = []
        for position, (path, array) in enumerate(zip(self._paths, contents, strict=True)):
            row = storable(array[0, ...] if array.shape[:1] == (1,) else array)
            if path not in self._stacks:
                self._make(path, row.shape, row.dtype)
            stack = self._stacks[path]
            if (row.shape, row.dtype) != (stack.shape, stack.dtype):
                ours, others = f"{row.dtype}{list(row.shape)}", f"{stack.dtype}{list(stack.shape)}"
                raise MisfitError(f"output {position} is {ours}, but other rows' are {others}")
            stored.append(row.tobytes())
            stack.at(int(name)).write(stored[-1])
        return Seal(digest=digest_in(b"".join(stored)))

    def drop(self, names: Iterable[Name]) -> None:
        """This also gives the stacks as many rows as there now are."""
        for path, stack in list(self._stacks.items()):
            if stack.rows != self._rows:
                self._make(path, stack.shape, stack.dtype)
        for row in (name for name in names if isinstance(name, int) and name < self._rows):
            for stack in self._stacks.values():
                stack.at(row).write(bytes(stack.row_bytes))

    def clear(self) -> None:
        """The next row decides the shape of all."""
        self.close()
        for path in self._paths:
            path.unlink(missing_ok=True)

    def flush(self) -> None:
        for stack in self._stacks.values():
            stack.file.flush()

    def close(self) -> None:
        while self._stacks:
            self._stacks.popitem()[1].file.close()

    def _make(self, path: Path, shape: tuple[int, ...], dtype: DType) -> None:
        path.parent.mkdir(exist_ok=True)
        with replacing(path) as file:
            # Rows not yet written are a hole in the file, so this takes no time or memory.
            new = open_memmap(file.name, "w+", dtype, (self._rows, *shape))  # type: ignore[no-untyped-call]
            if old := self._stacks.pop(path, None):
                file.seek(new.offset)
                length = min(old.rows, self._rows) * old.row_bytes
                with old.at(0) as source:
                    for done in range(0, length, BLOCK_BYTES):
                        file.write(source.read(min(length - done, BLOCK_BYTES)))
            del new
        self._stacks[path] = _opened(path)


def _opened(path: Path) -> _Stack:
    with damage_to_arrays(path):
        stack = np.load(path, mmap_mode="r")
        rows, shape, row_bytes = len(stack), stack.shape[1:], stack[0, ...].nbytes
    return _Stack(path.open("r+b"), stack.offset, rows, shape, stack.dtype, row_bytes)
