"""The last line of defence between a fault of ours and the caller."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ranvier.graph.errors import Error, InternalError, LimitError, ResultCode
from ranvier.graph.interruptions import is_interruption
from ranvier.graph.source import NeedsValues


def out_of_memory(where: object, error: BaseException | None = None) -> LimitError:
    """NumPy's own message has the size that was asked for."""
    detail = f" ({error})" if str(error or "") else ""
    cause = f"there is not enough memory{detail}"
    return LimitError(cause, where=where, code=ResultCode.OUT_OF_MEMORY)


@contextmanager
def guarded(model: str) -> Iterator[None]:
    """Whatever goes wrong while working on the model leaves as an `Error` with a place."""
    try:
        yield
    except Error as error:
        error.where = error.where or model
        raise
    except MemoryError as error:
        raise out_of_memory(model, error) from error
    except Exception as error:
        if isinstance(error, NeedsValues) or is_interruption(error):
            raise
        raise InternalError(f"{type(error).__name__}: {error}", where=model) from error
