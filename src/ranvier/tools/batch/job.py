"""A whole batch: hand out the inputs that are left, and record the outcomes in order."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ranvier.graph.source import Port
from ranvier.runtime.threads import default_threads
from ranvier.tools.batch import items, work
from ranvier.tools.batch.cluster import cluster
from ranvier.tools.batch.journal import JOURNAL, THE_INPUT
from ranvier.tools.batch.record import inherited_preparations, terms_of
from ranvier.tools.batch.store import Failure, claim
from ranvier.tools.batch.table import TABLE
from ranvier.tools.media.answers import Answerer
from ranvier.tools.media.preparation import UnpreparedError
from ranvier.tools.subject import Subject

# A chunk is large enough to hide the cost of handing it over, and small enough to bound memory.
_CHUNK_BYTES = 1 << 23
_CHUNK_FILES, _CHUNK_ROWS = 8, 64
_CHUNKS_A_WORKER = 3
_RECOUNT_SECONDS = 2


class Settings(NamedTuple):
    """`wait` is how many seconds a cluster may be without workers."""

    inputs: Sequence[str]
    output: Path
    csv: bool
    arrays: bool
    retry: bool
    jobs: int | None
    scheduler: str | None
    wait: float


class Watcher(NamedTuple):
    """`progress` is told how many inputs are finished, and of how many."""

    progress: Callable[[int, int], None]
    say: Callable[[str], None]


class Summary(NamedTuple):
    """`resumed` inputs had their results before this run. `redone` ones had changed, lost their
    results or failed by no fault of their own, and `dropped` ones are gone. `rechecked` ones are of
    a version 1 folder, and count as resumed if they came out the same. `note` is about the first
    that ran."""

    inputs: int
    resumed: int
    redone: int
    dropped: int
    rechecked: int
    ran: int
    failed: int
    seconds: float
    inputs_per_second: float
    results: Path
    note: str
    first_failure: Failure | None


def batch(subject: Subject, answerer: Answerer, settings: Settings, watcher: Watcher) -> Summary:
    found = items.find(settings.inputs, settings.output)
    # Separate inputs on separate cores never wait for each other, as one input's threads do.
    compiled = replace(subject, threads=subject.threads or 1).compile(subject.model)
    with claim(settings.output, found, len(compiled.outputs)) as store:
        inherited = None
        if store.earlier and not store.holds_only_failures:
            inherited = inherited_preparations(subject, store.earlier)
        if inherited:
            # Version 1 ranked any vector, and cut a list of boxes short.
            answerer = answerer._replace(is_top_given=True)
        scratch = None if settings.scheduler else settings.output
        task = work.Task(compiled, subject.reader(inherited), answerer, settings.arrays, scratch)
        lasting = [] if settings.retry else [THE_INPUT, settings.scheduler or ""]
        with _workers(task, settings, watcher) as workers:
            done = store.resume(terms_of(subject, task), lasting, inherited is not None)
            started, note = time.perf_counter(), ""
            watcher.progress(store.finished, len(found.names))
            most = _CHUNK_ROWS if isinstance(found, items.Rows) else _CHUNK_FILES
            chunks = _chunks(found.remaining(done), most, compiled.outputs)
            try:
                for outcomes in _in_order(workers, chunks):
                    store.add(outcomes)
                    note = note or next((outcome.note for outcome in outcomes if outcome.note), "")
                    watcher.progress(store.finished, len(found.names))
            except UnpreparedError:
                store.stop_unprepared()
                raise
        store.finish(with_table=settings.csv)
        seconds, ran = time.perf_counter() - started, store.finished - len(done)
        return Summary(
            inputs=store.finished,
            resumed=len(done) + store.confirmed,
            redone=store.redone,
            dropped=store.dropped,
            rechecked=store.rechecked,
            ran=ran,
            failed=store.failed,
            seconds=seconds,
            inputs_per_second=ran / seconds,
            results=settings.output / (TABLE if settings.csv else JOURNAL),
            note=note,
            first_failure=store.first_failure,
        )


def _workers(
    task: work.Task, settings: Settings, watcher: Watcher
) -> AbstractContextManager[work.Workers]:
    if settings.scheduler:
        return cluster(task, settings.scheduler, settings.wait, watcher.say)
    return work.threads(task, settings.jobs or max(default_threads() // task.compiled.threads, 1))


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
