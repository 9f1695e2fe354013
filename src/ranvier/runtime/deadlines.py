"""One thread that stops runs at their deadlines, on devices that do not watch the clock."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter_ns

from ranvier.devices.protocol import Control
from ranvier.graph.forks import after_fork


class _Watchdog:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._changed = threading.Condition()
        self._watched: dict[int, Control] = {}
        self._thread: threading.Thread | None = None

    @contextmanager
    def watching(self, control: Control) -> Iterator[None]:
        """Set `control.stop` if its deadline passes during the block, and never after it."""
        try:
            with self._changed:
                if self._thread is None:
                    self._thread = threading.Thread(target=self._watch, name="ranvier", daemon=True)
                    self._thread.start()
                self._watched[id(control)] = control
                self._changed.notify()
            yield
        finally:
            with self._changed:
                self._watched.pop(id(control), None)

    def _watch(self) -> None:
        with self._changed:
            while True:
                now, waits = perf_counter_ns(), []
                for control in self._watched.values():
                    if control.deadline_ns <= now:
                        control.stop = 1
                    else:
                        waits.append(min((control.deadline_ns - now) / 1e9, threading.TIMEOUT_MAX))
                self._changed.wait(min(waits, default=None))


WATCHDOG = _Watchdog()
after_fork(WATCHDOG.forget)
