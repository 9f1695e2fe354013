"""What a worker does with its inputs, and the two kinds of workers."""

from __future__ import annotations

import io
import pickle
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

from ranvier.graph.errors import DeviceError, Error, InputError
from ranvier.graph.types import Array
from ranvier.runtime.compiled import CompiledModel
from ranvier.tools.batch.items import Item
from ranvier.tools.media.answers import Answerer, Class, Detection
from ranvier.tools.media.inputs import Reader

_CONNECT_SECONDS = 10


class Outcome(NamedTuple):
    """Either `error`, or what the model gave."""

    name: str | int
    arrays: Sequence[Array] = ()
    top: Sequence[Class | Detection] = ()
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
            if isinstance(item.content, InputError):
                raise item.content
            if isinstance(item.content, bytes):
                feeds = self.reader.from_file(io.BytesIO(item.content))
            else:
                feeds = self.reader.from_arrays([item.content])
            arrays = self.compiled.run(*(feed.array for feed in feeds))
        except DeviceError:
            raise  # It is not this input's fault, and a later attempt may succeed.
        except Error as error:
            return Outcome(item.name, error=error.cause)
        top = self.answerer.best(arrays)
        note = "; ".join(feed.note for feed in feeds if feed.note)
        return Outcome(item.name, arrays if self.keep_arrays else (), top, note)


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
    try:
        client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise DeviceError(
            f"the scheduler cannot be reached: {error}",
            where=address,
            remedy="give the address that `dask scheduler` printed",
        ) from None

    def submit(items: Sequence[Item]) -> Callable[[], list[Outcome]]:
        future = client.submit(_run_pickled, shared, pickle.dumps(items), pure=False)

        def wait() -> list[Outcome]:
            try:
                outcomes: list[Outcome] = future.result()
            except Error:
                raise
            except Exception as error:
                raise DeviceError(
                    f"the cluster failed: {error!r}",
                    where=address,
                    remedy="check that the workers have this version of Ranvier, then run again",
                ) from error
            return outcomes

        return wait

    with client, warnings.catch_warnings():
        # Scattered data would be lost with its worker. The result of a task is made again.
        warnings.filterwarnings("ignore", "Sending large graph")
        shared = client.submit(pickle.loads, pickle.dumps(task), pure=False)
        yield Workers(submit, lambda: sum(client.nthreads().values()))


def _run_pickled(task: Task, items: bytes) -> list[Outcome]:
    """The items travel as bytes, or Dask would take their names for the keys of its tasks."""
    return task.run(pickle.loads(items))
