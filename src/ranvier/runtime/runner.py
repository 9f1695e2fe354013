"""What stands behind `CompiledModel.run`: arrays in, fresh arrays out, nothing remembered."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from numpy import ndarray

from ranvier.graph.types import Array
from ranvier.runtime.engine import Engine
from ranvier.runtime.guard import out_of_memory
from ranvier.runtime.job import Job
from ranvier.runtime.ports import Ports
from ranvier.runtime.variants import Arrays

# Up to this many bytes in and out, copying through bound arrays is quicker than binding again.
_MOST_COPIED = 1 << 20
_MOST_JOBS = 32


class Runner:
    """Serves one thread at a time."""

    def __init__(self, engine: Engine, inputs: Ports, output_count: int) -> None:
        self._engine, self._inputs = engine, inputs
        self._no_buffers = [None] * output_count
        self._jobs: dict[Hashable, Job] = {}
        # The latest job with its native function, if that is all that it takes to run it again.
        self._latest: tuple[Job, Callable[[], int]] | None = None

    def run(self, given: Sequence[Any]) -> list[Array]:
        if self._latest is not None:
            job, launch = self._latest
            if len(given) == len(job.inputs):
                # On a small model this is the whole cost of a run, so even `strict` would show.
                for array, bound in zip(given, job.inputs):  # noqa: B905
                    if type(array) is not ndarray or array.shape != bound.shape:
                        break
                    if array.dtype != bound.dtype:
                        break
                    bound[...] = array
                else:
                    if status := launch():
                        raise job.failure(status)
                    return [output.copy() for output in job.outputs]
        try:
            return self._run(self._inputs.arrays(given))
        except MemoryError as error:
            raise out_of_memory(self._engine.repertoire.name) from error

    def _run(self, arrays: Arrays) -> list[Array]:
        repertoire = self._engine.repertoire
        if self._engine.state.cells:
            self._engine.state.reset()
        job = self._jobs.get(repertoire.signature(arrays))
        if job is None or job.plan.retired:
            if repertoire.choose(arrays).nbytes > _MOST_COPIED:
                job = Job(self._engine, arrays, self._no_buffers)
                job.run()
                return job.outputs
            job = Job(self._engine, arrays, self._no_buffers, staged=range(len(arrays)))
            if len(self._jobs) >= _MOST_JOBS:
                del self._jobs[next(iter(self._jobs))]
            self._jobs[repertoire.signature(arrays)] = job
        job.given = list(arrays)
        try:
            job.run()
        finally:
            job.given = []
        launch = job.shortcut() if len(job.staging) == len(arrays) else None
        self._latest = (job, launch) if launch else None
        return [output.copy() for output in job.outputs]
