"""Says whose fault a failure is, and reports what was done about it."""

from __future__ import annotations

import errno
from collections.abc import Sequence
from typing import Literal, NamedTuple

from ranvier.devices.registry import HOSTS
from ranvier.graph.errors import (
    DataError,
    DeadlineError,
    DeviceError,
    Error,
    LimitError,
    ResultCode,
    ShapeError,
    printable,
)
from ranvier.graph.origin import Origin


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


def attributed(error: Exception, device: str, origins: Sequence[Origin]) -> Error:
    """The exception as an `Error` with a place. One that is not ours is the device's fault."""
    if not isinstance(error, Error):
        is_memory = isinstance(error, MemoryError) or getattr(error, "errno", 0) == errno.ENOMEM
        code = ResultCode.OUT_OF_MEMORY if is_memory else None
        wrapped = DeviceError(f"{type(error).__name__}: {error}", code=code)
        wrapped.__cause__, error = error, wrapped
    if not error.where:
        error.where = ", ".join([*(origin.model for origin in origins[:1]), f"device {device!r}"])
    if isinstance(error, DeviceError):
        error.remedy = error.remedy or "run the model on another device"
    return error


def is_device_fault(error: Error, device: str) -> bool:
    """Whether another device might succeed. None would, past a limit of the host's own."""
    if isinstance(error, DataError | ShapeError | DeadlineError):
        return False
    return device not in HOSTS or not isinstance(error, LimitError)


def log_fallback(action: str, error: Error) -> None:
    # Importing logging takes milliseconds, which a run that goes well should not pay.
    import logging

    logging.getLogger("ranvier").warning(printable(f"{action}: {error.where}: {error.cause}"))
