"""Ranvier's errors, which are also of the types that programs written for LiteRT catch."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ranvier.graph.errors import Error, InputError
from ranvier.runtime.guard import out_of_memory


class InterpreterValueError(InputError, ValueError):
    """A model, an index or a value is wrong."""


class InterpreterTypeError(InputError, TypeError):
    """An argument is not even of the right type."""


class InterpreterRuntimeError(Error, RuntimeError):
    """Resizing, allocating or invoking failed."""


class DelegateError(InterpreterValueError, OSError):
    """LiteRT raises an OSError where the library is missing, and a ValueError where it fails."""


def recast(error: Error | MemoryError, kind: type[Error]) -> Error:
    if not isinstance(error, Error):
        error = out_of_memory("")
    return kind(error.cause, where=error.where, remedy=error.remedy, code=error.code)


@contextmanager
def raising(kind: type[Error]) -> Iterator[None]:
    """Ranvier's errors leave the block as this kind."""
    try:
        yield
    except (Error, MemoryError) as error:
        raise recast(error, kind) from error
