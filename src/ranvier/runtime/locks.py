"""A lock for long work, such as compiling, during which another thread may fork."""

from __future__ import annotations

import threading
from weakref import WeakSet

from ranvier.graph.forks import after_fork


class ForkSafeLock:
    """Reentrant, and free in a forked child, where the thread that held it does not exist."""

    def __init__(self) -> None:
        self.renew()
        _LOCKS.add(self)

    def renew(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *details: object) -> None:
        self._lock.release()


_LOCKS: WeakSet[ForkSafeLock] = WeakSet()


def _renew_all() -> None:
    for lock in _LOCKS:
        lock.renew()


after_fork(_renew_all)
