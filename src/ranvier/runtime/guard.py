"""The last line of defence between a strange model and the caller."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from ranvier.graph.errors import Error, InternalError, LimitError, ResultCode
from ranvier.graph.source import NeedsValues

_OBJECTS_PER_COLLECTION = 200_000


def out_of_memory(where: object) -> LimitError:
    return LimitError("there is not enough memory", where=where, code=ResultCode.OUT_OF_MEMORY)


@contextmanager
def _few_collections() -> Iterator[None]:
    """Compiling makes millions of objects that live on, which Python would scan time and again."""
    before = gc.get_threshold()
    if not 0 < before[0] < _OBJECTS_PER_COLLECTION:
        yield
        return
    gc.set_threshold(_OBJECTS_PER_COLLECTION, *before[1:])
    try:
        yield
    finally:
        gc.set_threshold(*before)


@contextmanager
def guarded(model: str) -> Iterator[None]:
    """Whatever goes wrong while working on the model leaves as an `Error` with a place."""
    try:
        with _few_collections():
            yield
    except Error as error:
        error.where = error.where or model
        raise
    except NeedsValues:
        raise
    except MemoryError as error:
        raise out_of_memory(model) from error
    except Exception as error:
        raise InternalError(f"{type(error).__name__}: {error}", where=model) from error
