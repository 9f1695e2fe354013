"""What Linux and macOS share."""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

from ranvier.native.systems.base import WORD, Stamp, System
from ranvier.native.systems.conventions import Convention

if TYPE_CHECKING:
    from pathlib import Path

RUNNABLE = mmap.PROT_READ | mmap.PROT_EXEC
WRITABLE = mmap.PROT_READ | mmap.PROT_WRITE
ANONYMOUS = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS


class Posix(System):
    name: str = sys.platform
    convention = Convention()

    def __init__(self) -> None:
        machine = os.uname().machine
        self.architecture = "aarch64" if machine == "arm64" else machine
        self.libc = ctypes.CDLL(None, use_errno=True)
        self._mmap = ctypes.CFUNCTYPE(*[WORD] * 7, use_errno=True)(("mmap", self.libc))

    def function_address(self, name: str) -> int:
        return ctypes.cast(self.libc[name], ctypes.c_void_p).value or 0

    def pages(self, size: int) -> mmap.mmap:
        return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)

    def map_code(self, code: bytes) -> int:
        address = self._map(len(code), WRITABLE, ANONYMOUS)
        ctypes.memmove(address, code, len(code))
        if self.libc.mprotect(WORD(address), WORD(len(code)), RUNNABLE):
            error = _last_error()
            self.unmap_code(address, len(code))
            raise error
        return address

    def map_file(self, descriptor: int, size: int) -> int:
        return self._map(size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor)

    def unmap_file(self, address: int, size: int) -> None:
        self.libc.munmap(WORD(address), WORD(size))

    unmap_code = unmap_file

    def put_back(self, address: int, size: int) -> None:
        self.libc.madvise(WORD(address), WORD(size), mmap.MADV_DONTNEED)

    def peak_resident_bytes(self) -> int:
        import resource

        return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    def release(self) -> str:
        return os.uname().release

    def open_to_read(self, path: str | Path) -> int:
        # A pipe in a file's place would wait for a writer.
        return os.open(path, os.O_RDONLY | os.O_NONBLOCK)

    def create_private(self, path: str | Path) -> int:
        return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)

    def publish(self, path: Path) -> None:
        path.chmod(0o644)

    def copy_permissions(self, source: Path, destination: Path) -> None:
        status = source.stat()
        # Only root may give a file away, and some file systems have no owners or modes.
        for owner in (-1, status.st_uid):
            with suppress(OSError):
                os.chown(destination, owner, status.st_gid)
        with suppress(PermissionError):
            destination.chmod(status.st_mode & 0o777)

    def is_trusted(self, descriptor: int, status: os.stat_result) -> bool:
        return status.st_uid in (os.geteuid(), 0) and not status.st_mode & 0o022

    def stamp(self, file: int | str | Path) -> Stamp:
        s = os.stat(file)
        return Stamp(s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns)

    def _map(self, size: int, protection: int, flags: int, descriptor: int = -1) -> int:
        address: int = self._mmap(0, size, protection, flags, descriptor, 0)
        if address == -1:
            raise _last_error()
        return address


def _last_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
