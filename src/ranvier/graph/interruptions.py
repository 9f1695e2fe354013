"""Tells the caller's own exceptions from failures of ours.

A signal's handler runs inside whatever code the signal interrupts, so what it raises looks like a
failure of that code. It must reach the caller as it is.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager


def is_interruption(error: BaseException) -> bool:
    """Whether it is Ctrl-C or the like, or came from a signal's handler."""
    if not isinstance(error, Exception):
        return True
    outer = error.__traceback__
    while outer and (inner := outer.tb_next):
        # Only a handler is given the frame that it is called from.
        values = list(inner.tb_frame.f_locals.values())
        packed = [value[-1] for value in values if type(value) is tuple and value]
        if any(value is outer.tb_frame for value in values + packed):
            return True
        outer = inner
    return False


@contextmanager
def tolerating(*kinds: type[Exception]) -> Iterator[None]:
    """`contextlib.suppress`, for work that is long enough to be interrupted."""
    try:
        yield
    except kinds as error:
        if is_interruption(error):
            raise
