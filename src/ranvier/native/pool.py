"""What all steps in the process share: the workers' mailboxes, and memory that no run is using.

Generated code does all the work on both (see `backends.llvm.parallel` and `backends.llvm.heap`).
"""

from __future__ import annotations

import ctypes
import os

from ranvier.native.frame import HEAP_WORDS, MAILBOX_WORDS, HeapWord, PoolWord
from ranvier.native.memory import Code
from ranvier.native.system import keep_for_good, shared_words

MOST_THREADS = 256
_POOL, _HEAP = shared_words(MAILBOX_WORDS * MOST_THREADS), shared_words(HEAP_WORDS)
POOL, HEAP = ctypes.addressof(_POOL), ctypes.addressof(_HEAP)


def offer_worker(code: Code, offset: int) -> None:
    """The first image to offer its worker function serves all, since a worker never returns."""
    if not _POOL[PoolWord.WORKER]:
        keep_for_good(code)
        _POOL[PoolWord.WORKER] = code.address + offset


def _forget_other_threads() -> None:
    """A forked child has no workers until a run wants some."""
    ctypes.memset(POOL + 8 * PoolWord.BUSY, 0, 8 * (len(_POOL) - PoolWord.BUSY))
    if _HEAP[HeapWord.LOCK]:
        # The list of blocks may be half changed.
        _HEAP[HeapWord.LOCK] = _HEAP[HeapWord.COUNT] = 0


os.register_at_fork(after_in_child=_forget_other_threads)
