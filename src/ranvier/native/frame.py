"""The words that generated code shares with its caller: a step's frame, and the pool."""

from __future__ import annotations

from enum import IntEnum

# A kernel may read this far past a buffer, to fill a group whose other weights are zero.
SLACK = 128


class Slot(IntEnum):
    """The fixed words. The addresses of the inputs and outputs follow, and then the symbols."""

    CONSTANTS = 0
    ARENA = 1
    # The address of a `Control`.
    CONTROL = 2
    # Set by a kernel that meets an index out of range.
    FAULT = 3
    # `void grow(word number, word bytes)` replaces a growing buffer, if there is the memory.
    GROW = 4
    # C's `clock_gettime`.
    CLOCK = 5
    # `int poll(void)` lets Python handle signals, and gives zero if all is well.
    POLL = 6
    NEXT_POLL = 7
    POOL = 8
    # The workspace's words: an address and a capacity per growing buffer, then the profile.
    TABLE = 9
    FIRST_TENSOR = 10


class Status(IntEnum):
    """What the entry function returns. From `FIRST_FAILURE` on, it numbers the step's own."""

    OK = 0
    STOPPED = 1
    INTERRUPTED = 2
    OUT_OF_MEMORY = 3
    FIRST_FAILURE = 4


# Each worker's mailbox has a cache line or two to itself.
MAILBOX_WORDS = 16


class Word(IntEnum):
    """The words of the pool. The mailboxes follow."""

    BUSY = 0
    SYSCALL = 1
    YIELD = 2
    CLOCK = 3
    KERNEL = 8
    ARGUMENTS = 9
