"""The compile cache: pickled objects in a private, bounded directory.

An entry is one file: a header, a pickle, and the pickle's arrays, each aligned so that it can be
mapped back in place. It appears by an atomic rename, so writers need no lock, and carries a
checksum, so a damaged one is a miss. No trouble here ever fails a compile.
"""

from __future__ import annotations

import copyreg
import io
import mmap
import os
import pickle
import re
import struct
import sys
import time
import zlib
from _blake2 import blake2b
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from ranvier.graph.interruptions import tolerating
from ranvier.graph.types import Array
from ranvier.native.arrays import ALIGNMENT, aligned, aligned_bytes

_DEFAULT_MEGABYTES = 2048
# The format, the key, the model's name, the checksum of all that follows, the number of parts.
_HEADER = struct.Struct("<8s40s200sII")
_FORMAT = b"ranvier1"
_OUR_FILES = re.compile(r"[0-9a-f]{40}\.[a-z]+(\.[0-9a-f]{16}\.partial)?")
# Smaller entries are read, because each mapping holds a file descriptor open.
_LEAST_MAPPED = 1 << 18
_CHUNK = 1 << 16
_BLOCK = 4096
_ABANDONED_SECONDS = 600
# For each directory, what this process may write before it has to look at the total again.
_allowance: dict[Path, int] = {}


class Entry(NamedTuple):
    """A file in the cache. `used` is when it was last read or written, as from `time.time`."""

    path: Path
    model: str
    kind: str
    nbytes: int
    used: float


def directory() -> Path:
    if chosen := os.environ.get("RANVIER_CACHE"):
        return Path(os.path.expanduser(chosen))
    if sys.platform == "linux":
        # Importing platformdirs for this would take longer than the rest of a warm start.
        return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "ranvier")
    import platformdirs

    return platformdirs.user_cache_path("ranvier")


def size_limit() -> int:
    """The most bytes that the cache keeps. Zero turns it off."""
    chosen = os.environ.get("RANVIER_CACHE_MB", "")
    return (int(chosen) if chosen.isdecimal() else _DEFAULT_MEGABYTES) << 20


def digest(data: bytes) -> str:
    if len(data) < 1 << 24:
        return blake2b(data, digest_size=20).hexdigest()
    # OpenSSL hashes faster, but loading it costs 4 MB, which only a large model dwarfs.
    import hashlib

    return hashlib.sha256(data).hexdigest()[:40]


def key(*parts: object) -> str:
    """A name for what this version of the code makes from these parts."""
    return digest(ascii((_code_version(), parts)).encode())


def load(key: str, kind: str) -> object:
    """What was stored under the key, with read-only arrays; None if it is missing or damaged."""
    file = open_entry(key, kind)
    if file is None:
        return None
    with file, tolerating(Exception):
        pickled, *arrays = read_parts(file, key)
        return pickle.loads(pickled, buffers=arrays)
    return None


def store(key: str, kind: str, model: str, value: object) -> None:
    """Keep the value, if it pickles and there is room."""
    pickled = io.BytesIO()
    arrays: list[pickle.PickleBuffer] = []
    pickler = pickle.Pickler(pickled, protocol=5, buffer_callback=arrays.append)
    pickler.dispatch_table = {**copyreg.dispatch_table, np.ndarray: _reduce_array}
    # A plug-in's executable need not pickle.
    with tolerating(Exception):
        pickler.dump(value)
        write_entry(key, kind, model, [pickled.getbuffer(), *(array.raw() for array in arrays)])


def _reduce_array(array: Array) -> Any:
    """What an array repeats is stored once, so that state which starts as zeros takes no room."""
    distinct = array[..., *(slice(None) if stride else slice(1) for stride in array.strides)]
    if distinct.size < array.size:
        return np.broadcast_to, (distinct.copy(), array.shape)
    return array.__reduce_ex__(5)


def open_entry(key: str, kind: str) -> BinaryIO | None:
    """The entry's file, provided that no other user can have written it: it holds code."""
    path = directory() / f"{key}.{kind}"
    if not size_limit() or not os.path.isfile(path):
        return None
    try:
        file = path.open("rb", buffering=0)
    except OSError:
        return None
    if not _is_private(os.fstat(file.fileno())):
        file.close()
        return None
    with suppress(OSError):
        os.utime(path)
    return file


def read_parts(file: BinaryIO, key: str) -> list[memoryview]:
    """The parts of an open entry. Raises ValueError if it is damaged."""
    size = os.fstat(file.fileno()).st_size
    # Reading by position leaves alone the offset, which a forked process would share.
    header = _read_at(file, 0, _HEADER.size).ljust(_HEADER.size)
    format, stored_key, _, checksum, count = _HEADER.unpack(header)
    body = (_read_at(file, start, _CHUNK) for start in range(_HEADER.size, size, _CHUNK))
    if (format, stored_key, checksum) != (_FORMAT, key.encode(), _checksum(body, count)):
        raise ValueError("the entry is damaged")
    if size >= _LEAST_MAPPED:
        whole = memoryview(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ))
    else:
        copy = aligned_bytes(size).data
        copy[:] = _read_at(file, 0, size)
        whole = copy.toreadonly()
    parts, end = [], _HEADER.size + 8 * count
    for length in struct.unpack_from(f"<{count}Q", whole, _HEADER.size):
        start = aligned(end)
        end = start + length
        parts.append(whole[start:end])
    return parts


def write_entry(key: str, kind: str, model: str, parts: list[memoryview]) -> None:
    pieces: list[bytes | memoryview] = [struct.pack(f"<{len(parts)}Q", *map(len, parts))]
    size = _HEADER.size + len(pieces[0])
    for part in parts:
        pieces += bytes(aligned(size) - size), part
        size = aligned(size) + len(part)
    # Vector code may read a little past the last array.
    pieces.append(bytes(ALIGNMENT))
    if size > size_limit():
        return
    name = model.encode(errors="replace")
    header = _HEADER.pack(_FORMAT, key.encode(), name, _checksum(pieces, len(parts)), len(parts))
    folder = directory()
    partial = folder / f"{key}.{kind}.{os.urandom(8).hex()}.partial"
    try:
        with tolerating(OSError):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            _make_room(folder, size)
            with open(partial, "xb", opener=_open_privately) as file:
                file.writelines([header, *pieces])
            partial.replace(folder / f"{key}.{kind}")
    finally:
        _remove(partial)


def discard(key: str, kind: str) -> None:
    _remove(directory() / f"{key}.{kind}")


def entries() -> list[Entry]:
    """What the cache holds, the most recently used first."""
    found = []
    for path, status in _files(directory()):
        with suppress(OSError), path.open("rb") as file:
            name = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size, b"\0"))[2]
            model = name.rstrip(b"\0").decode(errors="replace")
            found.append(Entry(path, model, path.suffix[1:], status.st_size, status.st_mtime))
    return sorted(found, key=lambda entry: -entry.used)


def clear() -> int:
    """Remove every entry, but nothing else in the directory. Returns the bytes freed."""
    return sum(status.st_size for path, status in _files(directory()) if _remove(path))


def _make_room(folder: Path, needed: int) -> None:
    """Evict what has been unused for longest, and what killed writers left behind."""
    limit, needed = size_limit(), max(needed, _BLOCK)
    # Listing the directory for every small entry would take time quadratic in their number.
    _allowance[folder] = min(_allowance.get(folder, 0), limit // 64) - needed
    if _allowance[folder] >= 0:
        return
    files = sorted(_files(folder), key=lambda file: file[1].st_mtime)
    room = limit - needed - sum(max(status.st_size, _BLOCK) for _, status in files)
    for path, status in files:
        abandoned = path.suffix == ".partial" and time.time() - status.st_mtime > _ABANDONED_SECONDS
        if (room < limit // 64 or abandoned) and _remove(path):
            room += max(status.st_size, _BLOCK)
    _allowance[folder] = room


def _files(folder: Path) -> Iterator[tuple[Path, os.stat_result]]:
    with suppress(OSError):
        for name in filter(_OUR_FILES.fullmatch, os.listdir(folder)):
            with suppress(OSError):
                yield folder / name, os.lstat(folder / name)


def _remove(path: Path) -> bool:
    with suppress(OSError):
        path.unlink()
        return True
    return False


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _is_private(status: os.stat_result) -> bool:
    return os.name != "posix" or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)


def _read_at(file: BinaryIO, start: int, length: int) -> bytes:
    if hasattr(os, "pread"):
        return os.pread(file.fileno(), length, start)
    file.seek(start)
    return file.read(length)


def _checksum(pieces: Iterable[bytes | memoryview], seed: int) -> int:
    for piece in pieces:
        seed = zlib.crc32(piece, seed)
    return seed


@cache
def _code_version() -> str:
    """Changes whenever the package's source does, by the test that Python uses for bytecode."""
    package = os.path.dirname(os.path.dirname(__file__))
    files = []
    for folder, subfolders, names in os.walk(package):
        subfolders[:] = (name for name in subfolders if name != "__pycache__")
        for name in names:
            with suppress(OSError):
                status = os.stat(os.path.join(folder, name))
                files.append((folder[len(package) :], name, status.st_size, status.st_mtime_ns))
    return digest(ascii((sorted(files), sys.version, np.__version__)).encode())
