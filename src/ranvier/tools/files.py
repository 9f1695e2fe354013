"""Writes files whole or not at all."""

from __future__ import annotations

import errno
import io
import os
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from ranvier.graph.errors import InputError
from ranvier.graph.types import Array, is_float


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
    if path.suffix.lower() == ".npy" and len(arrays) == 1:
        with replacing(path) as file:
            file.write(_as_npy(arrays[0]))
    elif path.suffix.lower() == ".npz":
        # numpy.savez takes names as keywords, and so cannot save a tensor called "file".
        with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
            for position, (name, array) in enumerate(zip(names, arrays, strict=True)):
                key = name if name and names.count(name) == 1 else f"output_{position}"
                with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                    np.save(member, storable(array))
    else:
        remedy = "end the name with .npz" + (" or .npy" if len(arrays) == 1 else "")
        raise InputError("this kind of file cannot hold the outputs", where=path, remedy=remedy)


def _as_npy(array: Array) -> memoryview:
    """Given a real file, NumPy writes past Python, and loses the reason for a failure."""
    buffer = io.BytesIO()
    np.save(buffer, storable(array))
    return buffer.getbuffer()


def storable(array: Array) -> Array:
    """NumPy's files have no bfloat16 or float8, but float32 holds those exactly."""
    return array.astype(np.float32) if is_float(array.dtype) and array.dtype.kind != "f" else array
