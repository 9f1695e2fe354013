"""What all steps in the process share: the workers' mailboxes, and memory that no run is using.

Generated code does all the work on both (see `backends.llvm.parallel` and `backends.llvm.heap`).
"""

from __future__ import annotations

import ctypes

from ranvier.graph.forks import after_fork
from ranvier.native.frame import HEAP_WORDS, MAILBOX_WORDS, HeapWord, Mail, PoolWord
from ranvier.native.memory import Code, pages
from ranvier.native.systems import system
from ranvier.native.systems.conventions import Service

MOST_THREADS = 256
_CALLS = system.convention.calls(system.architecture)
# The first words of the pool and of the heap.
SERVICES = [system.function_address(_CALLS[s][0]) if s in _CALLS else 0 for s in Service]
SERVICES[Service.TICKS_PER_SECOND] = system.ticks_per_second


def shared_words(count: int) -> ctypes.Array[ctypes.c_int64]:
    """The services, then zeros. Workers read them until the process ends."""
    words = (ctypes.c_int64 * count).from_buffer(pages(8 * count))
    words[: len(Service)] = [*SERVICES]
    keep_for_good(words)
    return words


def keep_for_good(thing: object) -> None:
    """Even while the interpreter shuts down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


_POOL, _HEAP = shared_words(MAILBOX_WORDS * MOST_THREADS), shared_words(HEAP_WORDS)
POOL, HEAP = ctypes.addressof(_POOL), ctypes.addressof(_HEAP)


def offer_worker(code: Code, offset: int) -> None:
    """The first image to offer its worker function serves all, since its workers never return."""
    if not _POOL[PoolWord.WORKER]:
        keep_for_good(code)
        _POOL[PoolWord.WORKER] = code.address + offset


def dismiss_worker(mailbox: int) -> None:
    """End the thread that waits at this address. No run may use its pool again."""
    ctypes.c_int32.from_address(mailbox).value = Mail.DISMISSED
    arguments = [mailbox if a == "place" else a for a in _CALLS[Service.WAKE][1]]
    wake = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(arguments))(SERVICES[Service.WAKE])
    wake(*arguments)


def _forget_other_threads() -> None:
    """A forked child has no workers until a run wants some."""
    ctypes.memset(POOL + 8 * PoolWord.BUSY, 0, 8 * (len(_POOL) - PoolWord.BUSY))
    if _HEAP[HeapWord.LOCK]:
        # The list of blocks may be half changed.
        _HEAP[HeapWord.LOCK] = _HEAP[HeapWord.COUNT] = 0


after_fork(_forget_other_threads)
