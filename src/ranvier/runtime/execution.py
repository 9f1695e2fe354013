"""A reusable run of a compiled model, with its own buffers and its own state.

Every way to run a model comes here. Once a run has shown that the next takes only one call to a
device, `_launch` is that call, and anything that would change it sets it back to None.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from time import perf_counter, perf_counter_ns
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from numpy import ndarray

from ranvier.devices.protocol import Control
from ranvier.graph.errors import DeadlineError, InputError, ResultCode, StateError
from ranvier.graph.forks import unforked
from ranvier.graph.types import Array
from ranvier.runtime import ports, streams
from ranvier.runtime.binding import MOST_COPIED, NOT_LAUNCHED, Binding
from ranvier.runtime.failures import Fallback, OutputShape, OutputSizeError
from ranvier.runtime.fallback import Attempt
from ranvier.runtime.guard import out_of_memory
from ranvier.runtime.plans.selection import Choice, Plans
from ranvier.runtime.ports import Key, Ports
from ranvier.runtime.repeats import Repeat
from ranvier.runtime.state import State
from ranvier.runtime.steps import StepTiming, Workspaces

if TYPE_CHECKING:
    from concurrent.futures import Future

    from ranvier.runtime.futures import Run

# Small bindings are kept for when their shapes return.
_MOST_BINDINGS = 32
_LARGEST_KEPT = 1 << 19
_LONGEST_SECONDS = 1e9
_UNWATCHED = nullcontext()


class Timing(NamedTuple):
    """The sums over a run's steps. Attempts that failed are not counted."""

    hardware: float | None
    driver: float
    steps: tuple[StepTiming, ...]


class Execution:
    """Made by `CompiledModel.execution`. It runs one computation at a time, any number of times."""

    def __init__(
        self,
        plans: Plans,
        inputs: Ports,
        outputs: Ports,
        loop_timeout: float | None,
        keeps_state: bool = True,
    ) -> None:
        self._plans, self._inputs, self._outputs, self._name = plans, inputs, outputs, plans.name
        self._control = Control(loop_timeout_ns=_nanoseconds(loop_timeout or 0))
        self._control.threads = plans.policy.options.threads
        self._workspaces = Workspaces(self._control)
        self._state, self._keeps_state = State(), keeps_state
        # Holds a token unless a call is in progress. Taking it with `del` is atomic, quicker
        # than a lock, and gives Ctrl-C no moment to strike before the `try` that returns it.
        self._idle = deque([None])
        self._arrays: dict[int, Array | None] = {}
        self._buffers: list[Array | None] = [None] * len(outputs.all)
        self._replaced: set[int] = set()
        self._bindings: dict[Hashable, Binding] = {}
        self._binding: Binding | None = None
        self._is_attached = False
        self._launch: Callable[[], int] | None = None
        # For `calls.py`, by the inputs' shapes.
        self._repeats: dict[Hashable, Repeat] = {}
        self._latest_repeat: Repeat | None = None
        # Of the last run: its outputs if it succeeded, or after a short buffer what was needed.
        self._results: list[Array] | None = None
        self._needed: Sequence[OutputShape] = ()
        self._attempt = Attempt(plans, self._workspaces)
        self._launch_seconds: float | None = None
        self._started: Run[Execution] | None = None
        self._closed = self._is_abandoned = False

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
        position, binding = self._inputs.position(key), self._binding
        is_whole = shape is None and not offset and length is None
        # On a small model, a stream of arrays that are all alike would spend most of its time here.
        if self._is_attached and binding and is_whole and type(data) is ndarray and self._idle:
            is_alike = data.shape == binding.choice.input_shapes[position]
            if is_alike and data.dtype is self._inputs.all[position].dtype:
                if data is self._arrays[position]:
                    return
                is_apart = data.base is None or not binding.writes_to(data)
                if is_apart and position in binding.staged:
                    self._arrays[position] = binding.staged[position] = data
                    return
        port = self._inputs.all[position]
        if is_whole:
            array = ports.input_array(port, data, self._name)
        else:
            array = ports.input_region(port, data, shape, offset, length, self._name)
        self._claim("bind an input")
        try:
            self._is_attached, self._launch = False, None
            old, self._arrays[position] = self._arrays.get(position), array
            self._replaced.discard(position)
            is_alike = old is not None and array is not None and old.shape == array.shape
            if is_alike and array is not None and array.nbytes <= MOST_COPIED:
                self._replaced.add(position)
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
        try:
            self._buffers[position], self._is_attached, self._launch = buffer, False, None
        finally:
            self._idle.append(None)

    def compute(self, timeout: float | None = None) -> None:
        """Run, and return when the outputs are ready. `timeout` is in seconds."""
        try:
            del self._idle[0]
        except IndexError:
            self._claim("start a run")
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
                self._compute(None, status)
        except BaseException:
            self._results = self._launch = None
            raise
        finally:
            self._idle.append(None)

    def start(
        self, after: Iterable[Future[Any]] = (), timeout: float | None = None
    ) -> Run[Execution]:
        """Run on another thread once the futures in `after` have succeeded, when `timeout` starts.

        The future's result is this execution. It can be awaited, and cancelling it stops the run.
        """
        with unforked:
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

        It yields each item's outputs as new arrays.
        """
        for item in inputs:
            values = self._inputs.in_order(item if isinstance(item, tuple) else (item,))
            for position, value in enumerate(values):
                self.set_input(position, value)
            self.compute()
            yield [self.output(position).copy() for position in range(len(self._buffers))]

    def cancel(self) -> None:
        """From any thread, stop the run in progress, which then raises a `DeadlineError`."""
        if started := self._started:
            started.cancel()
        else:
            self._stop()

    def output(self, key: Key) -> Array:
        """An output of the last run, where it was written. The next run may overwrite it."""
        results = self._results
        if results is None or not self._idle:
            results = self._completed("read an output")
        return results[self._outputs.position(key)]

    def output_shape(self, key: Key) -> tuple[int, ...]:
        """An output's shape in the last run, even if that failed for want of room."""
        if self._needed and self._idle:
            return self._needed[self._outputs.position(key)].shape
        return tuple(self.output(key).shape)

    @property
    def timing(self) -> Timing:
        """How long the last run took, in all and step by step."""
        self._completed("read the timing")
        steps = self._attempt.timings
        if self._launch_seconds is not None and self._binding:
            steps = [self._binding.quick_timing(self._launch_seconds)]
        known = [step.hardware for step in steps if step.hardware is not None]
        hardware = sum(known) if len(known) == len(steps) else None
        return Timing(hardware, sum(step.driver for step in steps), tuple(steps))

    @property
    def fallbacks(self) -> list[Fallback]:
        """What failed in the last run, and was run again on the CPU."""
        return list(self._attempt.fallbacks)

    @property
    def state(self) -> State:
        """The model's state tensors by name. Reading gives a copy; assigning copies in."""
        plan = self._plans.principal()
        if plan is not None and any(state.name not in self._state for state in plan.state):
            streams.declare(self._state, self._plans, plan, {})
        return self._state

    @state.setter
    def state(self, snapshot: Mapping[str, object]) -> None:
        self.state.update(snapshot)

    def reset_state(self) -> None:
        """Put every state tensor back to its initial value."""
        self._claim("reset the state")
        try:
            self._state.reset()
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
        try:
            self._use_state(other._state)
        finally:
            self._idle.append(None)

    def close(self) -> None:
        """Wait for a run that was started, then let go of all memory, so that pools can close."""
        if started := self._started:
            started.wait()
        if self._closed:
            return
        self._claim("close it")
        try:
            self._forget_bindings()
            self._closed, self._results, self._needed = True, None, ()
            self._arrays, self._buffers = {}, []
            self._state, self._workspaces = State(), Workspaces(self._control)
            self._attempt = Attempt(self._plans, self._workspaces)
        finally:
            self._idle.append(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is not None:
            self.cancel()
        self.close()

    def _claim(self, action: str) -> None:
        # Whoever cancelled a run has no more use for it, and it is about to end.
        if (started := self._started) and self._control.stop:
            started.wait()
        try:
            del self._idle[0]
        except IndexError:
            raise self._busy(action) from None
        if self._closed:
            self._idle.append(None)
            raise self._too_late(action)

    def _use_state(self, state: State) -> None:
        self._forget_bindings()
        self._state = state

    def _forget_bindings(self) -> None:
        self._launch = self._binding = self._launch_seconds = self._latest_repeat = None
        self._is_attached, self._bindings, self._repeats = False, {}, {}

    def _begin(self, timeout: float | None) -> None:
        if self._closed:
            raise self._too_late("start a run")
        if timeout is not None:
            ports.expect_seconds(timeout, "timeout", self._name)
        self._inputs.expect_all(self._arrays)
        self._results = self._launch = None
        self._needed, self._control.stop = (), 0
        if self._is_abandoned:
            self._stop()

    def _bind(self) -> Binding:
        """The binding for the arrays as they are now, attached to them."""
        binding = self._binding
        is_settled = binding and not binding.choice.reads_values and self._is_attached
        if not binding or not is_settled or self._plans.is_retired(binding.plan):
            arrays = [self._arrays[position] for position in range(len(self._arrays))]
            binding = self._switch(self._plans.choose(arrays))
            binding.attach(arrays, self._buffers, self._replaced)
            self._is_attached = True
        return binding

    def _switch(self, choice: Choice) -> Binding:
        key, binding = (choice.plan, choice.input_shapes), self._binding
        self._is_attached = False
        if binding and key == (binding.plan, binding.choice.input_shapes):
            return binding
        if binding and binding.choice.nbytes <= _LARGEST_KEPT:
            binding.detach()
            self._bindings[binding.plan, binding.choice.input_shapes] = binding
        self._binding = binding = None
        self._binding = self._bindings.pop(key, None) or Binding(
            self._plans, choice, self._workspaces, self._state, self._keeps_state
        )
        if len(self._bindings) > _MOST_BINDINGS:
            del self._bindings[next(iter(self._bindings))]
        return self._binding

    def _compute(self, timeout: float | None, status: int | None = None) -> None:
        """The way that serves every run. A `status` is that of a quick launch that failed."""
        control, self._launch_seconds = self._control, None
        attempt = self._attempt = Attempt(self._plans, self._workspaces)
        try:
            control.deadline_ns = 0 if timeout is None else self._deadline(timeout)
            binding = self._binding if status and self._binding else self._bind()
            if launch := None if status else binding.quick_launch():
                started = perf_counter()
                status = launch()
                self._launch_seconds = None if status else perf_counter() - started
            if status or not launch:
                with _watching(binding, control) if control.deadline_ns else _UNWATCHED:
                    binding.run(attempt, None if status == NOT_LAUNCHED else status)
                launch = None if attempt.fallbacks else binding.quick_launch()
        except OutputSizeError as error:
            self._needed = error.outputs
            raise
        except DeadlineError as error:
            if control.is_due():
                self._explain_stop(error, timeout)
            raise
        except MemoryError as error:
            raise out_of_memory(self._name, error) from error
        finally:
            control.deadline_ns = 0
        self._results = binding.outputs
        self._launch = None if binding.choice.reads_values else launch
        # A stop that came too late for this run must not hit the next.
        if control.stop:
            self._launch = None

    def _deadline(self, timeout: float) -> int:
        if timeout <= 0:
            raise DeadlineError(
                "the deadline had passed before the run began",
                where=self._name,
                remedy="give a timeout above zero",
                code=ResultCode.MISSED_DEADLINE_PERSISTENT,
            )
        return perf_counter_ns() + _nanoseconds(timeout)

    def _stop(self) -> None:
        self._control.stop = 1
        self._launch = None

    def _explain_stop(self, error: DeadlineError, timeout: float | None) -> None:
        """Devices know only that they were stopped. This says why."""
        is_late = 0 < self._control.deadline_ns <= perf_counter_ns()
        error.cause = f"the run took over {timeout:g} s" if is_late else "the run was cancelled"
        error.remedy = "allow more time, or give smaller inputs" if is_late else ""
        error.where, error.args = self._name, (error.cause,)

    def _completed(self, action: str) -> list[Array]:
        results = self._results
        if not self._idle:
            raise self._busy(action)
        if self._closed:
            raise self._too_late(action)
        if results is None:
            raise StateError(
                f"cannot {action}: no run has completed, or the last one failed",
                where=self._name,
                remedy="call compute() first",
            )
        return results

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


def _watching(binding: Binding, control: Control) -> Any:
    if all(step.is_direct for step in binding.plan.steps):
        return _UNWATCHED
    with unforked:
        from ranvier.runtime.deadlines import WATCHDOG

    return WATCHDOG.watching(control)


def _nanoseconds(seconds: float) -> int:
    """Rounded up, since zero would mean no limit."""
    return math.ceil(min(seconds, _LONGEST_SECONDS) * 1e9)
