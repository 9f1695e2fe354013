"""The format of an entry of the cache: a header, aligned parts that map in place, and a trailer.

An entry has a checksum, but reading gigabytes at every start would cost more than the start. So a
sound entry is sealed, by a fixed time of modification that any write would change, and a large one
that is still sealed is not read through again. Its time of access says when it was last used.
"""

from __future__ import annotations

import os
import stat
import struct
import time
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress

from ranvier.native import versions
from ranvier.native.arrays import aligned, aligned_bytes
from ranvier.native.frame import SLACK
from ranvier.native.mapping import Mapping
from ranvier.native.systems import system

# The format, the key, the model's name, the packages' versions, the checksum of all that follows,
# and the number of parts.
_HEADER = struct.Struct("<8s40s200s120sII")
_FORMAT = b"ranvier2"
_SEAL_NS = 10**18
_LEAST_MAPPED = 1 << 16


def size_of(parts: Sequence[memoryview]) -> int:
    return _HEADER.size + sum(map(len, _pieces(parts, " " * 40)))


def write(path: str, key: str, model: str, parts: Sequence[memoryview]) -> None:
    pieces, label = _pieces(parts, key), model.encode(errors="replace")
    fields = key.encode(), label, versions.of_packages(), _checksum(pieces, len(parts)), len(parts)
    with open(system.create_private(path), "wb") as file:
        file.writelines([_HEADER.pack(_FORMAT, *fields), *pieces])
    os.utime(path, ns=(time.time_ns(), _SEAL_NS))


def read(path: str, key: str, is_wanted: bool) -> list[memoryview] | None:
    """The parts, unless the entry is damaged or outdated, or another user could have written it.

    One that is not wanted, but only looked at, may be outdated and does not count as used.
    """
    descriptor = system.open_to_read(path)
    try:
        status = os.fstat(descriptor)
        # An entry holds code, so whoever can write one can run as its reader.
        if not stat.S_ISREG(status.st_mode) or not system.is_trusted(descriptor, status):
            return None
        if status.st_size < _HEADER.size:
            return None
        mapping = Mapping(descriptor, status.st_size) if status.st_size >= _LEAST_MAPPED else None
        whole = mapping.view if mapping else _copy(descriptor, status.st_size)
        # Through the mapping, these two would bring in the pages round them.
        header = _read_at(descriptor, _HEADER.size + 8, 0).ljust(_HEADER.size + 8)
        trailer = _read_at(descriptor, len(key), status.st_size - len(key))
    finally:
        os.close(descriptor)
    format, stored_key, _, packages, checksum, count = _HEADER.unpack_from(header)
    if (format, stored_key, trailer) != (_FORMAT, key.encode(), key.encode()):
        return None
    if is_wanted and not versions.agree_with(packages.rstrip(b"\0")):
        return None
    if mapping is None or status.st_mtime_ns != _SEAL_NS:
        if checksum != _checksum([whole[_HEADER.size :]], count):
            return None
        if mapping:
            mapping.put_back()
    with suppress(OSError):
        os.utime(path, ns=(time.time_ns() if is_wanted else status.st_atime_ns, _SEAL_NS))
    parts, end = [], _HEADER.size + 8 * count
    for length in struct.unpack_from(f"<{count}Q", header if count == 1 else whole, _HEADER.size):
        start = aligned(end)
        end = start + length
        parts.append(whole[start:end])
    return parts


def label_of(path: str) -> str:
    with open(system.open_to_read(path), "rb") as file:
        label: bytes = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size, b"\0"))[2]
    return label.rstrip(b"\0").decode(errors="replace")


def _pieces(parts: Sequence[memoryview], key: str) -> list[bytes | memoryview]:
    pieces: list[bytes | memoryview] = [struct.pack(f"<{len(parts)}Q", *map(len, parts))]
    size = _HEADER.size + len(pieces[0])
    for part in parts:
        pieces += bytes(aligned(size) - size), part
        size = aligned(size) + len(part)
    # Vector code may read a little past the last array. The key shows that the end was written.
    return [*pieces, bytes(SLACK), key.encode()]


def _copy(descriptor: int, size: int) -> memoryview:
    copy = aligned_bytes(size).data
    copy[:] = _read_at(descriptor, size, 0).ljust(size)
    return copy.toreadonly()


def _read_at(descriptor: int, size: int, offset: int) -> bytes:
    os.lseek(descriptor, offset, os.SEEK_SET)
    return os.read(descriptor, size)


def _checksum(pieces: Iterable[bytes | memoryview], seed: int) -> int:
    for piece in pieces:
        seed = zlib.crc32(piece, seed)
    return seed
