"""A reusable run of a compiled model, with its own buffers and its own state."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from time import perf_counter
from typing import TYPE_CHECKING, Any, Self

from numpy import ndarray

from ranvier.devices.registry import CPU
from ranvier.graph.errors import DeadlineError, InputError, ResultCode, StateError
from ranvier.graph.types import Array
from ranvier.runtime import ports
from ranvier.runtime.engine import Engine, StepTiming, Timing
from ranvier.runtime.failures import Fallback, OutputShape, OutputSizeError
from ranvier.runtime.guard import out_of_memory
from ranvier.runtime.job import Job, declare_state
from ranvier.runtime.ports import Key, Ports
from ranvier.runtime.state import State

if TYPE_CHECKING:
    from concurrent.futures import Future

    from ranvier.runtime.futures import Run

# An input that keeps being replaced is copied up to this size, which is quicker than rebinding.
_MOST_COPIED = 1 << 17


class Execution:
    """Made by `CompiledModel.execution`. It runs one computation at a time, any number of times."""

    def __init__(self, engine: Engine, inputs: Ports, outputs: Ports) -> None:
        self._engine, self._inputs, self._outputs = engine, inputs, outputs
        self._name = engine.repertoire.name
        # Holds a token unless a call is in progress. Taking it with `del` is atomic, quicker
        # than a lock, and gives Ctrl-C no moment to strike before the `try` that returns it.
        self._idle = deque([None])
        self._arrays: dict[int, Array | None] = {}
        self._buffers: list[Array | None] = [None] * len(outputs.all)
        self._staged: set[int] = set()
        self._job: Job | None = None
        self._spares: Sequence[Array | None] = ()
        # The job whose results can be read, and after a short buffer the shapes that were needed.
        self._completed: Job | None = None
        self._needed: Sequence[OutputShape] = ()
        # Set while calling this is all that it takes to run the completed job again.
        self._launch: Callable[[], int] | None = None
        self._launch_seconds: float | None = None
        self._started: Run | None = None
        self._missed: float | None = None
        self._closed = False

    def set_input(
        self,
        key: Key,
        data: Any,
        *,
        shape: Sequence[int] | None = None,
        offset: int = 0,
        length: int | None = None,
    ) -> None:
        """Bind an array, or a region of a pool, which each run then reads. None omits the input."""
        position, job = self._inputs.position(key), self._job
        is_whole = shape is None and not offset and length is None
        # On a small model, a stream of arrays that are all alike would spend most of its time here.
        if job and is_whole and type(data) is ndarray and self._idle:
            bound = job.inputs[position]
            is_alike = data.dtype is bound.dtype and data.shape == bound.shape
            if is_alike and (data is bound or position in job.staging):
                self._arrays[position] = job.given[position] = data
                return
        port = self._inputs.all[position]
        if is_whole:
            array = ports.input_array(port, data, self._name)
        else:
            array = ports.input_region(port, data, shape, offset, length, self._name)
        self._claim("bind an input")
        try:
            self._replace_input(position, array)
        finally:
            self._idle.append(None)

    def set_output(
        self, key: Key, buffer: Any, *, offset: int = 0, length: int | None = None
    ) -> None:
        """Have runs write to an array or a region of a pool. With None the execution allocates."""
        position = self._outputs.position(key)
        port = self._outputs.all[position]
        if buffer is not None:
            buffer = ports.output_region(port, buffer, offset, length, self._name)
        self._claim("bind an output")
        self._buffers[position], self._job, self._launch = buffer, None, None
        self._idle.append(None)

    def compute(self, timeout: float | None = None) -> None:
        """Run, and return when the outputs are ready. `timeout` is in seconds."""
        try:
            del self._idle[0]
        except IndexError:
            raise self._busy("start a run") from None
        try:
            launch = self._launch
            if launch is None or timeout is not None:
                self._begin(timeout)
                self._compute(timeout)
                return
            started = perf_counter()
            status = launch()
            self._launch_seconds = perf_counter() - started
            if status:
                assert self._completed is not None
                raise self._explained(self._completed.failure(status))
        except BaseException:
            self._completed = self._launch = None
            raise
        finally:
            self._idle.append(None)

    def start(self, after: Iterable[Future[Any]] = (), timeout: float | None = None) -> Run:
        """Run on another thread once the futures in `after` have succeeded, when `timeout` starts.

        The future's result is this execution. It can be awaited, and cancelling it stops the run.
        """
        from ranvier.runtime.futures import Run, dependencies

        earlier = dependencies(after, self._name)
        self._claim("start a run")
        try:
            self._begin(timeout)
        except BaseException:
            self._idle.append(None)
            raise

        def compute() -> Execution:
            self._compute(timeout)
            return self

        def finish() -> None:
            self._started = None
            self._idle.append(None)

        run = self._started = Run(self._name, compute, self._stop, finish)
        run.begin_after(earlier)
        return run

    def burst(self, inputs: Iterable[Any]) -> Iterator[list[Array]]:
        """Run on each item in turn: an array, a tuple of them, or a mapping from names to them.

        The outputs that it yields are the execution's own, which the next item overwrites.
        """
        for item in inputs:
            arrays = self._inputs.arrays(item if isinstance(item, tuple) else (item,))
            for position, array in enumerate(arrays):
                self.set_input(position, array)
            self.compute()
            yield list(self._results("read an output").outputs)

    def cancel(self) -> None:
        """From any thread, stop the run in progress, which then raises a `DeadlineError`."""
        if started := self._started:
            started.cancel()
        else:
            self._stop()

    def output(self, key: Key) -> Array:
        """An output of the last run, where it was written. The next run may overwrite it."""
        job = self._completed
        if job is None or not self._idle:
            job = self._results("read an output")
        return job.outputs[self._outputs.position(key)]

    def output_shape(self, key: Key) -> tuple[int, ...]:
        """An output's shape in the last run, even if that failed for want of room."""
        if self._needed and self._idle:
            return self._needed[self._outputs.position(key)].shape
        return tuple(self.output(key).shape)

    @property
    def timing(self) -> Timing:
        """How long the last run took, in all and step by step."""
        job, seconds = self._results("read the timing"), self._launch_seconds
        if seconds is None:
            return self._engine.timing(job.finished)
        return Timing(seconds, seconds, (StepTiming(CPU, seconds, seconds),))

    @property
    def fallbacks(self) -> list[Fallback]:
        """What failed in the last run, and was run again on the CPU."""
        return list(self._engine.fallbacks)

    @property
    def state(self) -> State:
        """The model's state tensors by name. Reading gives a copy; assigning copies in."""
        state, repertoire = self._engine.state, self._engine.repertoire
        plan = repertoire.principal()
        if plan is not None and any(name not in state.cells for name, _ in plan.state):
            declare_state(state, repertoire.planner, plan, {})
        return state

    def reset_state(self) -> None:
        """Put every state tensor back to its initial value."""
        self._claim("reset the state")
        try:
            self._engine.state.reset()
        finally:
            self._idle.append(None)

    def share_state(self, other: Execution) -> None:
        """Give up this execution's state for the other's. Tensors of one name become one tensor."""
        mine, theirs = self.state.cells, other.state.cells
        for name in mine.keys() & theirs.keys():
            a, b = mine[name].initial, theirs[name].initial
            if not mine[name].holds(b):
                raise InputError(
                    f"state {name!r} is {a.dtype}{list(a.shape)} here,"
                    f" but {b.dtype}{list(b.shape)} in {other._name}",
                    where=self._name,
                    remedy="share state between signatures or copies of one model",
                )
        self._claim("share state")
        self._engine.state, self._job, self._launch = other._engine.state, None, None
        self._idle.append(None)

    def close(self) -> None:
        """Wait for a run that was started, then let go of all memory, so that pools can close."""
        if started := self._started:
            started.wait()
        if not self._closed:
            self._claim("close it")
            self._closed, self._arrays = True, {}
            self._buffers, self._spares, self._needed = [], (), ()
            self._job = self._completed = self._launch = None
            self._engine = Engine(self._engine.repertoire, None)
            self._idle.append(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is not None:
            self.cancel()
        self.close()

    def _claim(self, action: str) -> None:
        try:
            del self._idle[0]
        except IndexError:
            raise self._busy(action) from None
        if self._closed:
            self._idle.append(None)
            raise self._too_late(action)

    def _replace_input(self, position: int, array: Array | None) -> None:
        old, job = self._arrays.get(position), self._job
        self._arrays[position] = array
        if job is None or old is None or array is None or job.inputs[position].shape != array.shape:
            self._staged.discard(position)
            self._job = self._launch = None
        elif position in job.staging:
            job.given[position] = array
        elif array is not old:
            if array.nbytes <= _MOST_COPIED:
                self._staged.add(position)
            self._job = self._launch = None

    def _begin(self, timeout: float | None) -> None:
        if self._closed:
            raise self._too_late("start a run")
        if timeout is not None:
            ports.expect_seconds(timeout, "timeout", self._name)
        self._inputs.expect_all(self._arrays)
        self._completed = self._launch = self._launch_seconds = None
        self._needed = ()
        self._engine.control.stop = 0

    def _compute(self, timeout: float | None) -> None:
        timer = None if timeout is None else self._set_deadline(timeout)
        try:
            job = self._job
            if job is None or not job.is_current():
                arrays = [self._arrays[position] for position in range(len(self._arrays))]
                self._job = None
                job = Job(self._engine, arrays, self._buffers, self._staged, self._spares)
                self._job, self._spares = job, job.owned
            job.run()
        except OutputSizeError as error:
            self._needed = error.outputs
            raise
        except DeadlineError as error:
            self._explained(error)
            raise
        except MemoryError as error:
            raise out_of_memory(self._name) from error
        finally:
            if timer:
                timer.cancel()
                timer.join()
        self._completed, self._launch = job, job.shortcut()
        # A stop that came too late for this run must not hit the next.
        if self._engine.control.stop:
            self._launch = None

    def _set_deadline(self, timeout: float) -> threading.Timer:
        if timeout <= 0:
            raise DeadlineError(
                "the deadline had passed before the run began",
                where=self._name,
                remedy="give a timeout above zero",
                code=ResultCode.MISSED_DEADLINE_PERSISTENT,
            )
        timer = threading.Timer(min(timeout, threading.TIMEOUT_MAX), self._stop, [timeout])
        timer.start()
        return timer

    def _stop(self, timeout: float | None = None) -> None:
        self._missed = timeout
        self._engine.control.stop = 1
        self._launch = None

    def _explained(self, error: BaseException) -> BaseException:
        """Devices know only that they were stopped. This says why."""
        if isinstance(error, DeadlineError) and self._engine.control.stop:
            missed = self._missed
            error.cause = f"the run took over {missed:g} s" if missed else "the run was cancelled"
            error.remedy = "allow more time, or give smaller inputs" if missed else ""
            error.where, error.args = self._name, (error.cause,)
        return error

    def _results(self, action: str) -> Job:
        job = self._completed
        if not self._idle:
            raise self._busy(action)
        if self._closed:
            raise self._too_late(action)
        if job is None:
            raise StateError(
                f"cannot {action}: no run has completed, or the last one failed",
                where=self._name,
                remedy="call compute() first",
            )
        return job

    def _busy(self, action: str) -> StateError:
        return StateError(
            f"cannot {action} while the execution is running",
            where=self._name,
            remedy="wait for the run to finish, or give each thread an execution of its own",
        )

    def _too_late(self, action: str) -> StateError:
        return StateError(
            f"cannot {action}: the execution is closed", where=self._name, remedy="make a new one"
        )
