"""What Ranvier asks of an operating system. Whatever fails raises OSError."""

from __future__ import annotations

import ctypes
import mmap
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from ranvier.native.systems.conventions import Convention

if TYPE_CHECKING:
    from pathlib import Path

# An argument or a result of a C function: any integer or address.
WORD = ctypes.c_ssize_t


class Stamp(NamedTuple):
    """Any write to a file changes it, since programs do not set the time of change."""

    device: int
    inode: int
    size: int
    modified: int
    changed: int


class System:
    name: str
    # "x86_64", "aarch64", or one that there is no code generator for.
    architecture: str
    convention: Convention
    # It has the functions of `math.h`.
    libc: ctypes.CDLL
    ticks_per_second = 0
    runs_linux_programs = False
    # Whether a file cannot be replaced or deleted while it is mapped.
    mappings_lock_files = False

    def function_address(self, name: str) -> int:
        """Of a function that the convention names."""
        raise NotImplementedError

    def pages(self, size: int) -> mmap.mmap:
        """Zeroed memory that is this process's own."""
        raise NotImplementedError

    def map_code(self, code: bytes) -> int:
        """The address of a copy that can be run and not written."""
        raise NotImplementedError

    def unmap_code(self, address: int, size: int) -> None:
        raise NotImplementedError

    def map_file(self, descriptor: int, size: int) -> int:
        """The address of a read-only view, which outlives the descriptor."""
        raise NotImplementedError

    def unmap_file(self, address: int, size: int) -> None:
        raise NotImplementedError

    def put_back(self, address: int, size: int) -> None:
        """Stop counting a view's pages as this process's memory."""
        raise NotImplementedError

    def trim_heap(self) -> None:
        """Give the system back what the C library has freed, where it would keep that."""

    def skip_exit_handlers(self) -> None:
        """Once Python has finished, end without the handlers that libraries have left so far."""

    def peak_resident_bytes(self) -> int:
        raise NotImplementedError

    def release(self) -> str:
        """The system's own version."""
        raise NotImplementedError

    def processor_name(self) -> str:
        return ""

    def processors(self) -> int:
        """How many are worth giving a thread."""
        return os.cpu_count() or 1

    def quotas(self) -> Iterable[float]:
        """The limits that a container sets on the process's time, in processors."""
        return ()

    def arm_features(self) -> set[str]:
        """By Linux's names. Only the system may ask an Arm processor."""
        return set()

    def second_level_cache_bytes(self) -> int | None:
        """What one core has of it."""
        return None

    def cache_folder(self) -> str:
        import platformdirs

        return platformdirs.user_cache_dir("ranvier", appauthor=False)

    def open_to_read(self, path: str | Path) -> int:
        """A descriptor that keeps no other process from writing, renaming or deleting the file."""
        raise NotImplementedError

    def create_private(self, path: str | Path) -> int:
        """A descriptor for writing a new file, which no other user can read or write."""
        raise NotImplementedError

    def publish(self, path: Path) -> None:
        """Let every user read the file."""
        raise NotImplementedError

    def copy_permissions(self, source: Path, destination: Path) -> None:
        """As far as this user may, and the file system can."""
        raise NotImplementedError

    def is_trusted(self, descriptor: int, status: os.stat_result) -> bool:
        """Whether only this user and the machine's administrators can write the file."""
        raise NotImplementedError

    def stamp(self, file: int | str | Path) -> Stamp:
        raise NotImplementedError
