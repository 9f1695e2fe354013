"""How generated code is called on each system, and every call that it makes there, as data.

So code for any system can be built on any other. It finds a service's function in the first words
of the memory that it shares with the process, and passes the arguments that are listed here.
"""

from __future__ import annotations

from collections.abc import Mapping
from enum import IntEnum


class Service(IntEnum):
    # Writes the time of `time.perf_counter_ns` to `time`: seconds and nanoseconds, or else ticks.
    CLOCK = 0
    # Not a function, but a number for a clock that counts ticks.
    TICKS_PER_SECOND = 1
    YIELD = 2
    # Sleeps, if the 32 bits at `place` hold `value`, which is also at the address `expected`.
    WAIT = 3
    WAKE = 4
    START_THREAD = 5
    # Gives the address of zeroed memory, or a number that is not positive.
    MAP = 6
    PREFER_HUGE_PAGES = 7
    UNMAP = 8


# A C function and its arguments. The caller supplies those that are names.
Call = tuple[str, tuple[int | str, ...]]


class Convention:
    """This one is for a system that Ranvier generates no code for."""

    architectures: tuple[str, ...] = ()
    # As LLVM spells them: for each function and each call, for each function, and for Arm.
    calling = ""
    attributes: tuple[str, ...] = ()
    arm_features = ""
    clock_counts_ticks = False

    def calls(self, architecture: str) -> Mapping[Service, Call]:
        """A service that the system lacks is left out."""
        return {}


_READ_WRITE = 3


class _Linux(Convention):
    architectures = "x86_64", "aarch64"

    def calls(self, architecture: str) -> Mapping[Service, Call]:
        futex, wait, wake = 202 if architecture == "x86_64" else 98, 128, 129
        monotonic, private_anonymous, huge_pages = 1, 0x22, 14
        return {
            Service.CLOCK: ("clock_gettime", (monotonic, "time")),
            Service.YIELD: ("sched_yield", ()),
            Service.WAIT: ("syscall", (futex, "place", wait, "value", 0)),
            Service.WAKE: ("syscall", (futex, "place", wake, 1, 0)),
            Service.START_THREAD: ("pthread_create", ("handle", 0, "function", "argument")),
            Service.MAP: ("mmap", (0, "size", _READ_WRITE, private_anonymous, -1, 0)),
            Service.PREFER_HUGE_PAGES: ("madvise", ("address", "size", huge_pages)),
            Service.UNMAP: ("munmap", ("address", "size")),
        }


class _Windows(Convention):
    architectures = ("x86_64",)
    calling = "win64cc"
    # A stack grows only when its guard page is touched, and there is no `__chkstk` to link with.
    attributes = "noredzone", '"probe-stack"="inline-asm"'
    clock_counts_ticks = True

    def calls(self, architecture: str) -> Mapping[Service, Call]:
        forever, commit_and_reserve, read_write, release = -1, 0x3000, 4, 0x8000
        return {
            Service.CLOCK: ("QueryPerformanceCounter", ("time",)),
            Service.YIELD: ("SwitchToThread", ()),
            Service.WAIT: ("WaitOnAddress", ("place", "expected", 4, forever)),
            Service.WAKE: ("WakeByAddressSingle", ("place",)),
            Service.START_THREAD: ("CreateThread", (0, 0, "function", "argument", 0, 0)),
            Service.MAP: ("VirtualAlloc", (0, "size", commit_and_reserve, read_write)),
            Service.UNMAP: ("VirtualFree", ("address", 0, release)),
        }


class _MacOS(Convention):
    """None of its calls is variadic, since Apple passes such arguments on the stack."""

    architectures = "aarch64", "x86_64"
    attributes = ('"frame-pointer"="all"',)
    arm_features = "+reserve-x18"

    def calls(self, architecture: str) -> Mapping[Service, Call]:
        uptime_raw, compare_and_wait, private_anonymous = 8, 1, 0x1002
        return {
            Service.CLOCK: ("clock_gettime", (uptime_raw, "time")),
            Service.YIELD: ("sched_yield", ()),
            # Apple's C++ library waits with these two. Their public names need macOS 14.4.
            Service.WAIT: ("__ulock_wait", (compare_and_wait, "place", "value", 0)),
            Service.WAKE: ("__ulock_wake", (compare_and_wait, "place", 0)),
            Service.START_THREAD: ("pthread_create", ("handle", 0, "function", "argument")),
            Service.MAP: ("mmap", (0, "size", _READ_WRITE, private_anonymous, -1, 0)),
            Service.UNMAP: ("munmap", ("address", "size")),
        }


LINUX, WINDOWS, MACOS = _Linux(), _Windows(), _MacOS()
