"""Errors that say where, why and what to do about it."""

from __future__ import annotations

from enum import IntEnum
from typing import Any


class ResultCode(IntEnum):
    """NNAPI's result codes."""

    NO_ERROR = 0
    OUT_OF_MEMORY = 1
    INCOMPLETE = 2
    UNEXPECTED_NULL = 3
    BAD_DATA = 4
    OP_FAILED = 5
    BAD_STATE = 6
    UNMAPPABLE = 7
    OUTPUT_INSUFFICIENT_SIZE = 8
    UNAVAILABLE_DEVICE = 9
    MISSED_DEADLINE_TRANSIENT = 10
    MISSED_DEADLINE_PERSISTENT = 11
    RESOURCE_EXHAUSTED_TRANSIENT = 12
    RESOURCE_EXHAUSTED_PERSISTENT = 13
    DEAD_OBJECT = 14


def printable(text: str) -> str:
    """The text with control characters escaped, so that a name cannot steer a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


class Error(Exception):
    """The base of every error that Ranvier raises."""

    code = ResultCode.OP_FAILED
    default_remedy = ""

    def __init__(
        self, cause: str, *, where: object = "", remedy: str = "", code: ResultCode | None = None
    ) -> None:
        super().__init__(cause)
        self.cause = cause
        self.where = str(where or "")
        self.remedy = remedy or self.default_remedy
        if code is not None:
            self.code = code

    def __str__(self) -> str:
        lines = [self.where, f"  cause:  {self.cause}"] if self.where else [self.cause]
        if self.remedy:
            lines.append(f"  remedy: {self.remedy}")
        return printable("\n".join(lines))

    def __reduce__(self) -> tuple[Any, ...]:
        # Subclasses have their own constructors, so pickling restores attributes instead.
        return Exception.__new__, (type(self), *self.args), {**vars(self), "args": self.args}


class ModelError(Error):
    """The model is missing, damaged or contradicts itself."""

    code = ResultCode.BAD_DATA
    default_remedy = "download or export the model again"


class ShapeError(Error):
    """Shapes or types do not fit an operator."""

    code = ResultCode.BAD_DATA
    default_remedy = "give the inputs shapes that the model accepts, or export it at this size"


class UndecidedError(ShapeError):
    """Lowering must know an extent that is still a symbol. Concrete shapes would settle it."""

    default_remedy = "compile with fixed input shapes"


class UnsupportedError(Error):
    """The model is sound, but uses something that Ranvier or the named devices cannot run."""

    code = ResultCode.BAD_DATA


class InputError(Error):
    """An argument of the caller's is wrong."""

    code = ResultCode.BAD_DATA


class DataError(Error):
    """The values in a tensor are invalid, such as an index out of range. No device would cope."""

    default_remedy = "check the values of the model's inputs"


class LimitError(Error):
    """A size or a depth is past one of the stated limits."""

    code = ResultCode.RESOURCE_EXHAUSTED_PERSISTENT
    default_remedy = "use a smaller model or input"


class ExpressionError(LimitError):
    """A symbolic size has grown too complex. Concrete shapes would make it a number."""

    default_remedy = "give the inputs fixed shapes"


class StateError(Error):
    """A call came at the wrong moment."""

    code = ResultCode.BAD_STATE


class DeviceError(Error):
    """A device failed or is unavailable. Another device might succeed."""


class DeadlineError(Error):
    """A deadline or a loop's timeout passed, or the run was cancelled."""

    code = ResultCode.MISSED_DEADLINE_TRANSIENT


class InternalError(Error):
    """A fault of Ranvier's own. The exception behind it is its `__cause__`."""

    default_remedy = "this is a bug in Ranvier, not in the model: please report it"


def loop_timed_out(seconds: float, where: object = "") -> DeadlineError:
    remedy = "check the loop's inputs, or raise the loop timeout"
    return DeadlineError(f"a loop ran for more than {seconds:g} s", where=where, remedy=remedy)
