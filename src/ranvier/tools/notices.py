"""What the tools tell a person on standard error while they work."""

from __future__ import annotations

import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from ranvier.graph.errors import printable

_PATIENCE, _TICK = 1.0, 0.1
_ERASE_LINE = "\r\x1b[K"


def say(text: str) -> None:
    print(printable(text), file=sys.stderr)


def compiling(name: str) -> AbstractContextManager[None]:
    return waiting(lambda: f"Compiling {name}")


@contextmanager
def waiting(activity: Callable[[], str]) -> Iterator[None]:
    """After a second, a terminal shows the activity and its time, on a line that is then erased.

    Importing rich for this would take seconds, as the work holds the interpreter's lock.
    """
    if not sys.stderr.isatty():
        yield
        return
    started, finished = time.monotonic(), threading.Event()

    def show() -> None:
        if finished.wait(_PATIENCE):
            return
        while not finished.is_set():
            text = printable(activity()).replace("\n", " ")
            room = max(shutil.get_terminal_size().columns - 16, 10)
            _write(f"{_ERASE_LINE}{text[:room]}... {time.monotonic() - started:.1f} s")
            finished.wait(_TICK)
        _write(_ERASE_LINE)

    thread = threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()


def _write(text: str) -> None:
    print(text, end="", file=sys.stderr, flush=True)
