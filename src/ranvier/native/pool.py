"""The process's worker threads, which live in generated code (see `kernels.parallel`).

Nothing depends on a worker turning up: the calling thread does any share that is left. So a
forked child, whose workers are gone, is correct even before it has new ones.
"""

from __future__ import annotations

import _thread
import ctypes
import os

from ranvier.native.frame import MAILBOX_WORDS, Word
from ranvier.native.memory import Code, address_of, function_address, libc, pages

MOST_THREADS = 256
_WORKER = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)


class Pool:
    def __init__(self) -> None:
        self._memory = pages(8 * MAILBOX_WORDS * (MOST_THREADS + 1))
        self.address = address_of(self._memory)
        self._workers: list[tuple[Code, int]] = []
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def staff(self, threads: int, code: Code, worker_offset: int) -> None:
        """Start workers until there are enough for this many threads, the caller included."""
        with self._lock:
            worker = _WORKER(code.address + worker_offset)
            while len(self._workers) + 1 < min(threads, MOST_THREADS):
                # A worker never returns, so its code and the pool must outlive the interpreter.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object((code, self._memory)))
                try:
                    _thread.start_new_thread(worker, (self.address, len(self._workers) + 1))
                except RuntimeError:
                    return
                self._workers.append((code, worker_offset))

    def _reset(self) -> None:
        inherited, self._workers = self._workers, []
        self._lock = _thread.allocate_lock()
        self._memory[:] = bytes(len(self._memory))
        words = memoryview(self._memory).cast("q")
        words[Word.SYSCALL] = function_address(libc.syscall)
        words[Word.YIELD] = function_address(libc.sched_yield)
        words[Word.CLOCK] = function_address(libc.clock_gettime)
        if inherited:
            self.staff(len(inherited) + 1, *inherited[0])


POOL = Pool()
