"""What a worker does with its inputs, and the two kinds of workers."""

from __future__ import annotations

import io
import logging
import pickle
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ranvier.graph.errors import DeviceError, Error, InputError
from ranvier.graph.types import Array
from ranvier.runtime.compiled import CompiledModel
from ranvier.tools.batch.items import Item
from ranvier.tools.media.answers import Answerer
from ranvier.tools.media.findings import Finding
from ranvier.tools.media.inputs import Feed, Reader, reading

_CONNECT_SECONDS = 10


class Outcome(NamedTuple):
    """Either `error`, or what the model gave."""

    name: str | int
    arrays: Sequence[Array] = ()
    top: Sequence[Finding] = ()
    note: str = ""
    error: str | None = None


class Task(NamedTuple):
    """All that a worker needs. It pickles, and the model then compiles for the worker."""

    compiled: CompiledModel
    reader: Reader
    answerer: Answerer
    keep_arrays: bool

    def run(self, items: Sequence[Item]) -> list[Outcome]:
        return list(map(self._one, items))

    def _one(self, item: Item) -> Outcome:
        try:
            feeds = self._feeds(item)
            arrays = self.compiled.run(*(feed.array for feed in feeds))
        except DeviceError:
            raise  # It is not this input's fault, and a later attempt may succeed.
        except Error as error:
            return Outcome(item.name, error=error.cause)
        except MemoryError:
            return Outcome(item.name, error="the memory ran out")
        top = self.answerer.best(arrays)
        note = "; ".join(feed.note for feed in feeds if feed.note)
        return Outcome(item.name, arrays if self.keep_arrays else (), top, note)

    def _feeds(self, item: Item) -> list[Feed]:
        match item.content:
            case InputError() as error:
                raise error
            case Path() as path:
                with reading(path) as file:
                    return self.reader.from_file(file)
            case bytes() as data:
                return self.reader.from_file(io.BytesIO(data))
            case row:
                return self.reader.from_arrays([row])


class Workers(NamedTuple):
    """`submit` starts on some items, and returns a function that waits for their outcomes."""

    submit: Callable[[Sequence[Item]], Callable[[], list[Outcome]]]
    size: Callable[[], int]


@contextmanager
def threads(task: Task, count: int) -> Iterator[Workers]:
    """Decoding, resizing and running all release the GIL, so threads use every core."""
    pool = ThreadPoolExecutor(count)
    try:
        yield Workers(lambda items: pool.submit(task.run, items).result, lambda: count)
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def cluster(task: Task, address: str) -> Iterator[Workers]:
    try:
        import distributed
    except ImportError:
        raise DeviceError(
            "a cluster needs Dask",
            remedy="pip install 'dask[distributed]', here and on the workers",
        ) from None
    # Dask logs a traceback for each failure, which it also raises.
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    try:
        client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise DeviceError(
            f"the scheduler cannot be reached: {error}",
            where=address,
            remedy="give the address that `dask scheduler` printed",
        ) from None

    def ask(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        try:
            return function(*arguments, **options)
        except Error:
            raise
        except Exception as error:
            raise DeviceError(
                f"the cluster failed: {error!r}",
                where=address,
                remedy="check that it is up and has this version of Ranvier, then run again",
            ) from error

    def submit(items: Sequence[Item]) -> Callable[[], list[Outcome]]:
        pickled = pickle.dumps([item.portable() for item in items])
        future = ask(client.submit, _run_pickled, shared, pickled, pure=False)
        return partial(ask, future.result)

    with client, warnings.catch_warnings():
        # Scattered data would be lost with its worker. The result of a task is made again.
        warnings.filterwarnings("ignore", "Sending large graph")
        shared = client.submit(pickle.loads, pickle.dumps(task), pure=False)
        yield Workers(submit, lambda: sum(ask(client.nthreads).values()))


def _run_pickled(task: Task, items: bytes) -> list[Outcome]:
    """The items travel as bytes, or Dask would take their names for the keys of its tasks."""
    return task.run(pickle.loads(items))
