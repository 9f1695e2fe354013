"""Events: the end of a computation on another thread, or a descriptor becoming readable."""

from __future__ import annotations

import os
import select
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress

from ranvier.graph.errors import Error, InputError, LimitError, ResultCode
from ranvier.nnapi.library import pointers
from ranvier.nnapi.library.pointers import Handle


class Event(Handle):
    """It owns its descriptor. Without an `outcome`, the descriptor alone says when it is over."""

    def __init__(self, descriptor: int | None, outcome: Future[None] | None = None) -> None:
        self.descriptor, self._outcome = descriptor, outcome
        if descriptor is not None:
            weakref.finalize(self, os.close, descriptor).atexit = False

    def wait(self) -> None:
        if self._outcome:
            return self._outcome.result()
        assert self.descriptor is not None
        poller = select.poll()
        poller.register(self.descriptor, select.POLLIN)
        ((_, happened),) = poller.poll()
        if happened & select.POLLERR or not happened & select.POLLIN:
            raise Error("the fence signalled an error, or was closed without signalling")
        return None

    def duplicate_descriptor(self, result: int) -> None:
        pointers.write("i", result, -1)
        if self.descriptor is None:
            raise InputError("the event has no descriptor")
        pointers.write("i", result, os.dup(self.descriptor))

    def free(self) -> None:
        with suppress(Exception):
            self.wait()
        super().free()


def from_descriptor(descriptor: int) -> Event:
    with suppress(OSError):
        if descriptor > 0:
            return Event(os.dup(descriptor))
    raise InputError(f"{descriptor} is not an open descriptor above 0")


def in_background(work: Callable[[], None], has_descriptor: bool) -> Event:
    outcome: Future[None] = Future()

    def run() -> None:
        try:
            work()
        except BaseException as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(None)
        if event.descriptor is not None:
            os.eventfd_write(event.descriptor, 1)

    try:
        event = Event(os.eventfd(0) if has_descriptor else None, outcome)
        # A fence that never signals must not keep Python from ending.
        threading.Thread(target=run, name="ranvier", daemon=True).start()
    except (OSError, RuntimeError) as error:
        raise LimitError(str(error), code=ResultCode.RESOURCE_EXHAUSTED_TRANSIENT) from None
    return event
