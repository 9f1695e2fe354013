"""The last line of defence between a strange model and the caller."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ranvier.graph.errors import Error, LimitError, ModelError, ResultCode
from ranvier.graph.source import NeedsValues


def out_of_memory(where: object) -> LimitError:
    return LimitError("there is not enough memory", where=where, code=ResultCode.OUT_OF_MEMORY)


@contextmanager
def guarded(model: str) -> Iterator[None]:
    """Whatever goes wrong while working on the model leaves as an `Error` with a place."""
    try:
        yield
    except Error as error:
        error.where = error.where or model
        raise
    except NeedsValues:
        raise
    except MemoryError as error:
        raise out_of_memory(model) from error
    except Exception as error:
        raise ModelError(
            f"the model could not be understood ({type(error).__name__}: {error})",
            where=model,
            remedy="export the model again; if other runtimes take it, report this as a bug",
        ) from error
