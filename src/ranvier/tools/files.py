"""Writes files whole or not at all."""

from __future__ import annotations

import errno
import functools
import os
import re
import shutil
import tempfile
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

import numpy as np

from ranvier.graph.errors import InputError
from ranvier.graph.types import Array, is_float
from ranvier.native.systems import system

_HELD_BYTES = 1 << 23
_LONGEST_KEY = 60_000


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is complete."""
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            # Renaming would put a file in the place of a pipe, or of /dev/null.
            with path.open("wb") as file:
                yield file
        else:
            with _renamed(Path(os.path.realpath(path)) if os.path.islink(path) else path) as file:
                yield file
    except OSError as error:
        raise InputError(
            f"the file cannot be written: {error.strerror or error}",
            where=path,
            remedy=remedy_for(error, "choose another path"),
        ) from None


@contextmanager
def _renamed(path: Path) -> Iterator[IO[bytes]]:
    # The name is fixed, so that a run after a killed one tidies up by writing it again.
    partial = path.with_name(f".{zlib.crc32(os.fsencode(path.name)):08x}.partial")
    try:
        with partial.open("wb") as file:
            # Before anything is written, so that a private file is never open to others.
            with suppress(FileNotFoundError):
                system.copy_permissions(path, partial)
            yield file
        os.replace(partial, path)
    finally:
        if os.path.lexists(partial):
            partial.unlink()


def remedy_for(error: OSError, otherwise: str) -> str:
    is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    return "free some space and run again" if is_full else otherwise


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def save_arrays(path: Path, names: Sequence[str], arrays: Sequence[Array]) -> None:
    """A .npy file for one array, or a .npz file with the arrays under their names."""
    with Stack() as stack:
        stack.add(arrays)
        stack.save(path, names)


def expect_array_file(path: Path, count: int) -> None:
    if path.suffix.lower() not in (".npz", ".npy" if count == 1 else ".npz"):
        remedy = "end the name with .npz" + (" or .npy" if count == 1 else "")
        raise InputError("this kind of file cannot hold the outputs", where=path, remedy=remedy)


def archive_keys(names: Sequence[str]) -> list[str]:
    """What a .npz file calls these tensors. Each key is a file's name, and never a path."""
    safe = [
        re.sub(r"[/\\\x00-\x1f\ud800-\udfff]|^\.+|(?<=^[A-Za-z]):(?!\d)", "_", n) for n in names
    ]
    taken, keys = Counter(safe), []
    for position, key in enumerate(safe):
        if not key or taken[key] > 1 or len(key.encode()) > _LONGEST_KEY:
            key = f"output_{position}"
            while key in taken:
                key += "_"
        keys.append(key)
    return keys


class Stack(ExitStack):
    """The outputs of a recording's windows. Past a few megabytes they wait in `folder`.

    One window's outputs are saved as they are, and those of several gain a first axis.
    """

    def __init__(self, folder: Path | None = None) -> None:
        super().__init__()
        self._folder, self._count = folder, 0
        self._first: list[Array] = []
        self._spools: list[IO[bytes]] = []

    def add(self, outputs: Sequence[Array]) -> None:
        arrays = list(map(storable, outputs))
        if not self._count:
            self._first = arrays
        elif [x.shape for x in arrays] != [x.shape for x in self._first]:
            raise InputError(
                "the outputs' shapes differ from window to window, so no array holds them all",
                remedy="do not save the arrays",
            )
        elif self._count == 1:
            spool = functools.partial(tempfile.SpooledTemporaryFile, _HELD_BYTES, dir=self._folder)
            self._spools = [self.enter_context(spool()) for _ in arrays]
        for file, array in zip(self._spools, arrays, strict=False):
            file.write(array.tobytes())
        self._count += 1

    def save(self, path: Path, names: Sequence[str]) -> None:
        expect_array_file(path, len(names))
        with replacing(path) as file:
            self.write(file, names, archive=path.suffix.lower() == ".npz")

    def write(self, file: IO[bytes], names: Sequence[str], *, archive: bool = False) -> None:
        """As .npy if there is one output and no archive is asked for, and otherwise as .npz."""
        if len(names) == 1 and not archive:
            self._write_output(0, file)
            return
        # numpy.savez takes names as keywords, and so cannot save a tensor called "file".
        with zipfile.ZipFile(file, "w") as zipped:
            for position, key in enumerate(archive_keys(names)):
                with zipped.open(f"{key}.npy", "w", force_zip64=True) as member:
                    self._write_output(position, member)

    def _write_output(self, position: int, file: IO[bytes]) -> None:
        """Given a real file, numpy.save writes past Python, and loses the reason for a failure."""
        first = self._first[position]
        shape = first.shape if self._count == 1 else (self._count, *first.shape)
        header = {"descr": first.dtype.str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)  # type: ignore[no-untyped-call]
        file.write(first.tobytes())
        if self._spools:
            self._spools[position].seek(0)
            shutil.copyfileobj(self._spools[position], file)


def storable(array: Array) -> Array:
    """NumPy's files have no bfloat16 or float8, but float32 holds those exactly."""
    return array.astype(np.float32) if is_float(array.dtype) and array.dtype.kind != "f" else array
