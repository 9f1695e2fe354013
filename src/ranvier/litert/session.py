"""Runs whose inputs and outputs stay in arrays of their own, as an interpreter's tensors do."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from weakref import WeakValueDictionary

from ranvier.devices.protocol import Options
from ranvier.formats.tflite import TfliteSource
from ranvier.graph.dims import Expr
from ranvier.graph.errors import Error
from ranvier.graph.source import Argument, NeedsValues, Port
from ranvier.runtime import memory
from ranvier.runtime.compiled import resolve_devices
from ranvier.runtime.engine import Engine
from ranvier.runtime.job import Job, declare_state
from ranvier.runtime.locks import ForkSafeLock
from ranvier.runtime.plans.planner import Planner
from ranvier.runtime.plans.repertoire import Repertoire
from ranvier.runtime.state import State

Shapes = tuple[tuple[int, ...], ...]

# Binding takes longer than a small model's run, so small setups are kept for when a size returns.
_MOST_SETUPS = 64
_LARGEST_KEPT_SETUP_BYTES = 1 << 19


class _Repertoires:
    """Interpreters of one model, such as one for each thread, compile it once and share it."""

    def __init__(self) -> None:
        self._known: WeakValueDictionary[Hashable, Repertoire] = WeakValueDictionary()
        self._lock = ForkSafeLock()

    def find(self, source: TfliteSource, shapes: Shapes, threads: int) -> Repertoire:
        ports = tuple(map(_resized, source.inputs, shapes))
        key = source.fingerprint, source.name, ports, threads
        with self._lock:
            repertoire = self._known.get(key)
            if repertoire is None:
                devices = resolve_devices(None, fallback=True)
                planner = Planner(source, devices, Options(threads), fallback=True)
                repertoire = self._known[key] = Repertoire(planner, ports)
            return repertoire


def _resized(port: Port, shape: tuple[int, ...]) -> Port:
    """The port with this shape, except where the file says that an extent may change."""
    if port.shape is None or len(port.shape) != len(shape):
        return port._replace(shape=shape)
    pairs = zip(port.shape, shape, strict=True)
    return port._replace(shape=tuple(old if isinstance(old, Expr) else new for old, new in pairs))


_REPERTOIRES = _Repertoires()


class Session:
    """One source, compiled for inputs of these ranks, with its working memory."""

    def __init__(self, source: TfliteSource, shapes: Shapes, threads: int, state: State) -> None:
        self.source, self.ranks = source, list(map(len, shapes))
        self.engine = Engine(_REPERTOIRES.find(source, shapes, threads), loop_timeout=None)
        self.engine.state = state
        self.setups: dict[Shapes, Setup] = {}

    def set_up(self, shapes: Shapes) -> Setup:
        setup = Setup(self.source, self.engine, shapes)
        if sum(array.nbytes for array in setup.arrays.values()) <= _LARGEST_KEPT_SETUP_BYTES:
            if len(self.setups) >= _MOST_SETUPS:
                del self.setups[next(iter(self.setups))]
            self.setups[shapes] = setup
        return setup


class Setup:
    """The inputs and outputs for one set of shapes, by their tensors' indices.

    An output whose shape only a run can tell is in `arrays` once there has been one.
    """

    def __init__(self, source: TfliteSource, engine: Engine, shapes: Shapes) -> None:
        self.source, self._engine = source, engine
        self._inputs = list(map(memory.zeros, shapes, (port.dtype for port in source.inputs)))
        self.inputs = dict(zip(source.input_indices, self._inputs, strict=True))
        self.arrays = dict(self.inputs)
        # The job's shortcut, once calling it is all that a run takes.
        self.launch: Callable[[], int] | None = None
        self._job: Job | None = None
        self._outputs_move = False
        try:
            job = self._bind()
        except Error:
            # The zeros that the inputs start as need not be a valid axis or shape.
            if not self._needs_values():
                raise
        else:
            for output in job.outputs:
                if output is None:
                    self._outputs_move = True
                else:
                    output[...] = 0
            self._publish(job)

    def run(self) -> bool:
        """Returns whether `arrays` may have changed."""
        job = self._job
        if job is None or not job.is_current():
            job, self._outputs_move = self._bind(), True
        job.run()
        self.launch = job.shortcut()
        if self._outputs_move:
            self._publish(job)
        return self._outputs_move

    def failure(self, status: int) -> BaseException:
        assert self._job is not None
        return self._job.failure(status)

    def repeat_last_run(self) -> None:
        """Run from the state that the last run began with, and leave the state as it is now."""
        cells = list(self._engine.state.cells.values())
        present = [cell.current.copy() for cell in cells]
        for cell in cells:
            cell.current[...] = cell.spare
        try:
            self.run()
        finally:
            for cell, contents in zip(cells, present, strict=True):
                cell.current[...] = contents

    def _bind(self) -> Job:
        job = self._job = Job(self._engine, self._inputs, [None] * len(self.source.outputs))
        if job.plan.state:
            sizes = job.plan.admission.sizes(self._inputs)
            declare_state(self._engine.state, self._engine.repertoire.planner, job.plan, sizes)
        return job

    def _publish(self, job: Job) -> None:
        pairs = zip(self.source.output_indices, job.outputs, strict=True)
        self.arrays = {index: array for index, array in pairs if array is not None} | self.inputs

    def _needs_values(self) -> bool:
        try:
            self.source.lower([Argument(array.shape) for array in self._inputs])
        except (NeedsValues, Error) as outcome:
            return isinstance(outcome, NeedsValues)
        return False
