"""A run in the background, which waits for others without holding a thread."""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from typing import Any, TypeVar

from ranvier.graph.errors import Error, InputError, LimitError, ResultCode

T = TypeVar("T")


def dependencies(after: object, model: str) -> list[Future[Any]]:
    futures: list[Any] = list(after) if isinstance(after, Iterable) else [after]
    for future in futures:
        if not isinstance(future, Future):
            raise InputError(
                f"cannot wait for a {type(future).__name__}",
                where=model,
                remedy="give `after` a list of concurrent.futures.Future",
            )
    return futures


_PATIENCE_SECONDS = 0.1


class Run(Future[T]):
    """`finish` is called exactly once, before any waiter wakes or any callback runs."""

    def __init__(
        self,
        model: str,
        compute: Callable[[], T],
        stop: Callable[[], None],
        finish: Callable[[], None],
    ) -> None:
        super().__init__()
        self._model, self._compute, self._stop, self._finish = model, compute, stop, finish
        self._turn = threading.Lock()
        self._awaited = 0
        self._begun = self._ended = False

    def begin_after(self, futures: Sequence[Future[Any]]) -> None:
        self._awaited = len(futures) + 1
        for future in futures:
            future.add_done_callback(self._count)
        self._count(None)

    def cancel(self) -> bool:
        """A run that has begun is stopped instead, and its future gets a `DeadlineError`."""
        with self._turn:
            if self._begun:
                if not self._ended:
                    self._stop()
                return self.cancelled()
            self._begun = self._ended = True
        self._finish()
        super().cancel()
        # This wakes `concurrent.futures.wait`.
        self.set_running_or_notify_cancel()
        return True

    def result(self, timeout: float | None = None) -> T:
        try:
            # On Windows, Ctrl-C does not end a wait for a lock.
            while timeout is None and not self.done():
                with suppress(TimeoutError):
                    self.exception(_PATIENCE_SECONDS)
            return super().result(timeout)
        except KeyboardInterrupt:
            self.cancel()
            raise

    def wait(self) -> None:
        """Until the run has ended, in whatever way."""
        with suppress(CancelledError):
            self.exception()

    def __await__(self) -> Generator[Any, None, T]:
        import asyncio

        return asyncio.wrap_future(self).__await__()

    def _count(self, future: Future[Any] | None) -> None:
        failure = None if future is None else self._failure_of(future)
        with self._turn:
            self._awaited -= 1
            if self._begun or (self._awaited and not failure):
                return
            self._begun = self.set_running_or_notify_cancel()
        try:
            # Even a failure gets a thread, or a long chain of dependents would fail recursively.
            threading.Thread(target=self._work, args=[failure], name="ranvier").start()
        except RuntimeError as error:
            code = ResultCode.RESOURCE_EXHAUSTED_TRANSIENT
            self._work(LimitError(str(error), where=self._model, remedy="use compute()", code=code))

    def _work(self, failure: BaseException | None) -> None:
        try:
            result = None if failure else self._compute()
        except BaseException as error:
            failure = error
        with self._turn:
            self._ended = True
        self._finish()
        if failure:
            self.set_exception(failure)
        else:
            assert result is not None
            self.set_result(result)

    def _failure_of(self, future: Future[Any]) -> Error | None:
        if future.cancelled():
            return Error("a run that this one waited for was cancelled", where=self._model)
        cause = future.exception()
        if cause is None:
            return None
        error = Error(
            f"a run that this one waited for failed with {type(cause).__name__}",
            where=self._model,
            remedy="see that run's error, which is this one's cause",
        )
        error.__cause__ = cause
        return error
