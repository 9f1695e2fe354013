"""Every call that generated code makes into the operating system, as data.

Generated code finds a service's function in the first words of the memory that it shares with the
process, and passes the arguments that are listed here.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import time
from enum import IntEnum

from ranvier.native.memory import function_address, libc, pages


class Service(IntEnum):
    # Writes seconds and nanoseconds to `time`, by the clock of `time.monotonic_ns`.
    CLOCK = 0
    YIELD = 1
    # Sleeps, if the 32 bits at `place` hold `value`.
    WAIT = 2
    WAKE = 3
    START_THREAD = 4
    # Gives the address of zeroed memory, or a number that is not positive.
    MAP = 5
    PREFER_HUGE_PAGES = 6
    UNMAP = 7


_FUTEX = {"x86_64": 202, "aarch64": 98}
_FUTEX_WAIT, _FUTEX_WAKE, _MADV_HUGEPAGE = 128, 129, 14
_PRIVATE = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
# The C function and its arguments. Generated code supplies those that are names.
_CALLS: dict[Service, tuple[str, tuple[int | str, ...]]] = {
    Service.CLOCK: ("clock_gettime", (time.CLOCK_MONOTONIC, "time")),
    Service.YIELD: ("sched_yield", ()),
    Service.WAIT: ("syscall", ("futex", "place", _FUTEX_WAIT, "value", 0)),
    Service.WAKE: ("syscall", ("futex", "place", _FUTEX_WAKE, 1, 0)),
    Service.START_THREAD: ("pthread_create", ("handle", 0, "function", "argument")),
    Service.MAP: ("mmap", (0, "size", *_PRIVATE, -1, 0)),
    Service.PREFER_HUGE_PAGES: ("madvise", ("address", "size", _MADV_HUGEPAGE)),
    Service.UNMAP: ("munmap", ("address", "size")),
}


def arguments_of(service: Service, architecture: str) -> list[int | str]:
    return [_FUTEX[architecture] if a == "futex" else a for a in _CALLS[service][1]]


def service_address(service: Service) -> int:
    return function_address(getattr(libc, _CALLS[service][0]))


def shared_words(count: int) -> ctypes.Array[ctypes.c_int64]:
    """The services' addresses, then zeros. Workers read them until the process ends."""
    words = (ctypes.c_int64 * count).from_buffer(pages(8 * count))
    words[: len(Service)] = [*map(service_address, Service)]
    keep_for_good(words)
    return words


def keep_for_good(thing: object) -> None:
    """Even while the interpreter shuts down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


def processors() -> int:
    return len(os.sched_getaffinity(0))
