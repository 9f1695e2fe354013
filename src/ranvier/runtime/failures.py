"""Says whose fault a failure is, and reports what was done about it."""

from __future__ import annotations

import errno
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal, NamedTuple

from ranvier.graph.errors import (
    DataError,
    DeadlineError,
    DeviceError,
    Error,
    InternalError,
    LimitError,
    ResultCode,
    ShapeError,
    printable,
)
from ranvier.graph.forks import unforked
from ranvier.graph.interruptions import is_interruption
from ranvier.graph.origin import Origin
from ranvier.runtime.guard import out_of_memory


class Fallback(NamedTuple):
    """A step failed with `error`, and the CPU ran that step again (partial) or the model (full)."""

    kind: Literal["partial", "full"]
    device: str
    step: int
    error: Error


class OutputShape(NamedTuple):
    shape: tuple[int, ...]
    sufficient: bool


class OutputSizeError(Error):
    """A buffer is too small. `outputs` has the shape of every output, so one retry is enough."""

    code = ResultCode.OUTPUT_INSUFFICIENT_SIZE
    default_remedy = "bind larger buffers, or none so that the execution allocates them"

    def __init__(self, cause: str, outputs: Sequence[OutputShape], where: object = "") -> None:
        super().__init__(cause, where=where)
        self.outputs = list(outputs)


@contextmanager
def blaming(device: str, is_host: bool, origins: Sequence[Origin] = ()) -> Iterator[None]:
    """What a device raises leaves the block as an `Error` with a place."""
    try:
        yield
    except Exception as error:
        if is_interruption(error):
            raise
        failure = error if isinstance(error, Error) else _foreign(error, is_host)
        if not failure.where:
            failure.where = ", ".join([*(o.model for o in origins[:1]), f"device {device!r}"])
        if isinstance(failure, DeviceError):
            failure.remedy = failure.remedy or "run the model on another device"
        if failure is error:
            raise
        raise failure from error


def _foreign(error: Exception, is_host: bool) -> Error:
    is_memory = isinstance(error, MemoryError) or getattr(error, "errno", 0) == errno.ENOMEM
    cause = f"{type(error).__name__}: {error}"
    if is_host:
        return out_of_memory("", error) if is_memory else InternalError(cause)
    return DeviceError(cause, code=ResultCode.OUT_OF_MEMORY if is_memory else None)


def is_device_fault(error: Error, is_host: bool) -> bool:
    """Whether another device might succeed. None would, past a limit of the host's own."""
    if isinstance(error, DataError | ShapeError | DeadlineError):
        return False
    return not is_host or not isinstance(error, LimitError)


def log_fallback(action: str, error: Error) -> None:
    # Importing logging takes milliseconds, which a run that goes well should not pay.
    with unforked:
        import logging

    logging.getLogger("ranvier").warning(printable(f"{action}: {error.where}: {error.cause}"))
