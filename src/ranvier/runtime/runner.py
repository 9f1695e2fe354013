"""What stands behind `CompiledModel.run`: arrays in, fresh arrays out, nothing remembered."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from numpy import ndarray

from ranvier.graph.types import Array
from ranvier.runtime import memory
from ranvier.runtime.engine import Engine
from ranvier.runtime.job import Job
from ranvier.runtime.plans.variants import Arrays
from ranvier.runtime.ports import Ports

# Up to this many bytes in and out, copying through bound arrays is quicker than binding again.
_MOST_COPIED = 1 << 20
_MOST_JOBS = 32

# Runs inputs just like the last ones, and gives None for any others.
Repeat = Callable[[Sequence[Any]], "list[Array] | None"]
_ATTEMPT = """
    if {form} and {checks}:
        {copies}
        if status := launch():
            raise failure(status)
        return [{results}]
"""
_CHECK = "type(x{i} := {value}) is ndarray and x{i}.shape == shape{i} and x{i}.dtype == dtype{i}"
# How to recognise each way of giving the inputs, and how to find one input in it.
_FORMS = {
    "len(given) == {count}": "given[{i}]",
    "len(given) == 1 and type(named := given[0]) is dict and len(named) == {count}": (
        "named.get(key{i})"
    ),
}


class Runner:
    """Serves one thread at a time. Small inputs are copied into arrays that stay bound."""

    def __init__(self, engine: Engine, inputs: Ports, output_count: int) -> None:
        self._engine, self._inputs = engine, inputs
        self._no_buffers = [None] * output_count
        self._jobs: dict[Hashable, tuple[Job, Repeat]] = {}
        self.repeat: Repeat = _decline

    def run(self, given: Sequence[Any]) -> list[Array]:
        """For inputs that `repeat` has declined."""
        arrays, repertoire = self._inputs.arrays(given), self._engine.repertoire
        job, repeat = self._jobs.get(repertoire.signature(arrays), (None, _decline))
        if job is not None and not job.plan.retired:
            for bound, array in zip(job.inputs, arrays, strict=True):
                if array is not None:
                    bound[...] = array
            job.run()
        elif repertoire.choose(arrays).nbytes <= _MOST_COPIED:
            job = self._first_run([None if a is None else memory.copy(a) for a in arrays])
            repeat = _repeater(job, self._inputs)
            if len(self._jobs) >= _MOST_JOBS:
                del self._jobs[next(iter(self._jobs))]
            self._jobs[repertoire.signature(arrays)] = job, repeat
        else:
            return self._first_run(arrays).outputs
        self.repeat = repeat
        return [output.copy() for output in job.outputs]

    def _first_run(self, arrays: Arrays) -> Job:
        job = Job(self._engine, arrays, self._no_buffers, keeps_state=False)
        job.run()
        return job


def _decline(given: Sequence[Any]) -> None:
    return None


def _repeater(job: Job, inputs: Ports) -> Repeat:
    """Written out for this job, since on a tiny model loops would be a third of a run."""
    launch = job.shortcut()
    is_omitted = any(array is None for array in job.given)
    if launch is None or is_omitted or not job.inputs or not job.outputs:
        return _decline
    names: dict[str, Any] = {"ndarray": ndarray, "launch": launch, "failure": job.failure}
    for i, (bound, port) in enumerate(zip(job.inputs, inputs.all, strict=True)):
        names |= {f"bound{i}": bound, f"shape{i}": bound.shape, f"dtype{i}": bound.dtype}
        names[f"key{i}"] = port.name if inputs.position(port.name) == i else i
    names |= {f"output{i}": output for i, output in enumerate(job.outputs)}
    positions = range(len(job.inputs))
    source = "def repeat(given):"
    for form, value in _FORMS.items():
        source += _ATTEMPT.format(
            form=form.format(count=len(positions)),
            checks=" and ".join(_CHECK.format(i=i, value=value.format(i=i)) for i in positions),
            copies="; ".join(f"bound{i}[...] = x{i}" for i in positions),
            results=", ".join(f"output{i}.copy()" for i in range(len(job.outputs))),
        )
    exec(source, names)
    # Left among its own globals, the function would keep the job alive until a collection.
    repeat: Repeat = names.pop("repeat")
    return repeat
