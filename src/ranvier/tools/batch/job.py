"""A whole batch: hand out the inputs that are left, and record the outcomes in order."""

from __future__ import annotations

import hashlib
import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ranvier.graph.source import Port
from ranvier.model import internals
from ranvier.runtime.threads import default_threads
from ranvier.tools.batch import items, work
from ranvier.tools.batch.store import JOURNAL, TABLE, Failure, Store
from ranvier.tools.media.answers import Answerer
from ranvier.tools.subject import Subject

# A chunk is large enough to hide the cost of handing it over, and small enough to bound memory.
_CHUNK_BYTES = 1 << 23
_CHUNK_FILES, _CHUNK_ROWS = 8, 64
_CHUNKS_A_WORKER = 3
_RECOUNT_SECONDS = 2


class Settings(NamedTuple):
    inputs: Sequence[str]
    output: Path
    csv: bool = True
    arrays: bool = True
    jobs: int | None = None
    scheduler: str | None = None


class Summary(NamedTuple):
    """`resumed` inputs were finished before this run. `note` is about the first that ran."""

    inputs: int
    resumed: int
    failed: int
    seconds: float
    inputs_per_second: float
    results: Path
    note: str
    first_failure: Failure | None


def batch(
    subject: Subject, answerer: Answerer, settings: Settings, progress: Callable[[int, int], None]
) -> Summary:
    """`progress` is told how many inputs are finished, and of how many."""
    found = items.find(settings.inputs, settings.output)
    is_rows = isinstance(found, items.Rows)
    # Separate inputs on separate cores never wait for each other, as one input's threads do.
    compiled = replace(subject, threads=subject.threads or 1).compile(subject.model)
    task = work.Task(compiled, subject.reader(), answerer, settings.arrays)
    names = [port.name for port in compiled.outputs]
    store = Store(settings.output, names, len(found) if is_rows else None)
    jobs = settings.jobs or max(default_threads() // compiled.threads, 1)
    if settings.scheduler:
        pool = work.cluster(task, settings.scheduler)
    else:
        pool = work.threads(task, jobs)
    with pool as workers, store.claim(_identity(subject, task, found.identity)):
        remaining = found.remaining(store.resume())
        resumed, started, note = store.finished, time.perf_counter(), ""
        progress(resumed, len(found))
        chunks = _chunks(remaining, _CHUNK_ROWS if is_rows else _CHUNK_FILES, compiled.outputs)
        for outcomes in _in_order(workers, chunks):
            store.add(outcomes)
            note = note or next((outcome.note for outcome in outcomes if outcome.note), "")
            progress(store.finished, len(found))
        if settings.csv:
            store.write_table()
    seconds = time.perf_counter() - started
    return Summary(
        inputs=store.finished,
        resumed=resumed,
        failed=store.failed,
        seconds=seconds,
        inputs_per_second=(store.finished - resumed) / seconds,
        results=settings.output / (TABLE if settings.csv else JOURNAL),
        note=note,
        first_failure=store.first_failure,
    )


def _identity(subject: Subject, task: work.Task, inputs: str) -> dict[str, object]:
    """Whatever decides the results. A folder never mixes those of two jobs."""
    weights = getattr(internals.source(subject.model), "external_files", ())
    return {
        "model": [_digest(subject.path), subject.signature, *map(_digest, sorted(weights))],
        "source of inputs": inputs,
        "preparation": [subject.shapes, [p.plain() for p in task.reader.preparations]],
        "list of labels": hashlib.sha256(repr(task.answerer.labels).encode()).hexdigest(),
        "--top": task.answerer.top,
        "--arrays": task.keep_arrays,
    }


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _chunks(
    remaining: Iterable[items.Item], most: int, outputs: Sequence[Port]
) -> Iterator[list[items.Item]]:
    given_back = sum(
        port.dtype.itemsize * math.prod(n for n in port.shape or () if isinstance(n, int))
        for port in outputs
    )
    chunk, nbytes = [], 0
    for item in remaining:
        chunk.append(item)
        nbytes += item.nbytes + given_back
        if len(chunk) == most or nbytes >= _CHUNK_BYTES:
            yield chunk
            chunk, nbytes = [], 0
    if chunk:
        yield chunk


def _in_order(
    workers: work.Workers, chunks: Iterable[list[items.Item]]
) -> Iterator[list[work.Outcome]]:
    """Only a few chunks a worker are under way at once. A cluster may grow meanwhile."""
    waiting: deque[Callable[[], list[work.Outcome]]] = deque()
    most, counted = 0, -math.inf
    for chunk in chunks:
        if time.monotonic() - counted > _RECOUNT_SECONDS:
            most, counted = _CHUNKS_A_WORKER * max(workers.size(), 1), time.monotonic()
        waiting.append(workers.submit(chunk))
        while len(waiting) >= most:
            yield waiting.popleft()()
    while waiting:
        yield waiting.popleft()()
