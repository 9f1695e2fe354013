"""The words that generated code shares with its caller: a step's frame, the pool and the heap."""

from __future__ import annotations

from enum import IntEnum

# A kernel may read this far past a buffer, to fill a group whose other weights are zero.
SLACK = 128
# Where a NumPy array has the address of its elements, as in C's `PyArray_DATA`.
ARRAY_DATA_OFFSET = object.__basicsize__
# An arena or a growing buffer larger than this is borrowed for each run.
MOST_KEPT_BYTES = 128 << 10


class Slot(IntEnum):
    """The fixed words. The addresses of the inputs and outputs follow, and then the symbols."""

    CONSTANTS = 0
    ARENA = 1
    ARENA_CAPACITY = 2
    # Zero if the caller provides the arena.
    BORROWED_ARENA_BYTES = 3
    # The address of a `Control`.
    CONTROL = 4
    # Set by a kernel that meets an index out of range.
    FAULT = 5
    # The function that replaces a growing buffer, and what it was last asked for.
    GROW = 6
    WANTED_BYTES = 7
    # The system's services of these names.
    CLOCK = 8
    TICKS_PER_SECOND = 9
    # `int poll(void)` lets Python handle signals, and gives zero if all is well.
    POLL = 10
    NEXT_POLL = 11
    POOL = 12
    HEAP = 13
    # The workspace's words: an address and a capacity per growing buffer, then the profile, then
    # the extents of the outputs in those buffers.
    TABLE = 14
    # How many of the growing buffers hold no output.
    TEMPORARIES = 15
    # The function that runs the step, and the address of the words of `builtin.Api`.
    STEP = 16
    PYTHON = 17
    # The address of a list of the addresses of the weights in the store.
    WEIGHTS = 18
    # The Python list of the inputs and outputs, whose addresses each launch fills in.
    ARRAYS = 19
    FIRST_TENSOR = 20


class Status(IntEnum):
    """What the entry function returns. From `FIRST_FAILURE` on, it numbers the step's own."""

    OK = 0
    STOPPED = 1
    INTERRUPTED = 2
    OUT_OF_MEMORY = 3
    FIRST_FAILURE = 4


# Each worker's mailbox has a cache line or two to itself.
MAILBOX_WORDS = 16


class PoolWord(IntEnum):
    """The words of the pool, after the system's services. The mailboxes follow."""

    # The function that a worker runs.
    WORKER = 9
    BUSY = 10
    STARTED_WORKERS = 11
    KERNEL = 12
    ARGUMENTS = 13
    FLOAT_MODE = 14


class Mail(IntEnum):
    IDLE = 0
    OPEN = 1
    RUNNING = 2
    ASLEEP = 3
    DISMISSED = 4


class MailboxWord(IntEnum):
    """The words of a mailbox after its `Mail`."""

    BEGIN = 1
    END = 2
    # Zero unless the worker ran the share.
    NANOSECONDS = 3
    # How much faster than the caller the worker has been, in parts of the caller's speed.
    LEAD = 4
    # What the worker is told when it starts, and the system's name for it.
    SHARE = 5
    THREAD = 6


class HeapWord(IntEnum):
    """The words of the heap, after the system's services."""

    LOCK = 9
    # How many blocks wait in the list.
    COUNT = 10
    RUNS = 11
    # For each power of two: the runs for which its blocks wait, and one more than the run that
    # returned the last block to be unmapped.
    PATIENCE = 16
    MISSED = 80
    BLOCKS = 144


BLOCK_WORDS = 4
HEAP_WORDS = 4096
