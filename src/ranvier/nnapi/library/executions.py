"""NNAPI's execution: a set of bindings and a state, which borrows one of Ranvier's to compute."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from threading import Lock
from time import perf_counter

from ranvier.graph.errors import Error, InputError, ResultCode, StateError
from ranvier.graph.types import Array
from ranvier.nnapi.library import events, pointers
from ranvier.nnapi.library.arguments import Argument, in_buffer, in_memory
from ranvier.nnapi.library.codes import DurationCode
from ranvier.nnapi.library.compilations import Burst, Compilation
from ranvier.nnapi.library.edges import Edge
from ranvier.nnapi.library.events import Event
from ranvier.nnapi.library.memories import Memory
from ranvier.nnapi.library.pointers import LIVE, Handle, array_at
from ranvier.runtime.execution import Timing
from ranvier.runtime.failures import OutputSizeError

_DEFAULT_LOOP_NS, _LONGEST_LOOP_NS = 2 * 10**9, 15 * 10**9
_NOT_AVAILABLE = (1 << 64) - 1
# Copying this many bytes of outputs is quicker than pointing an execution at the program's.
_MOST_COPIED = 1 << 17

_Shapes = list[tuple[int, ...]]


def default_loop_timeout() -> int:
    return _DEFAULT_LOOP_NS


def longest_loop_timeout() -> int:
    return _LONGEST_LOOP_NS


class Execution(Handle):
    # Programs make one for each call, so whatever has a default is not set until it changes.
    _is_preparing = True
    _is_reusable = _is_padded = _is_measured = _uses_memories = False
    _timeout_ns, _loop_timeout_ns, _output_bytes = 0, _DEFAULT_LOOP_NS, 0
    # Of the last computation: its shapes unless it failed, and the outputs that lacked room.
    _shapes: _Shapes | None = None
    _short: Sequence[int] = ()
    _timing: Timing | None = None
    _seconds_waited = 0.0

    def __init__(self, compilation: Compilation) -> None:
        compilation.expect_ready()
        self._compilation, self._computing = compilation, Lock()
        self._inputs: dict[int, Argument] = {}
        self._outputs: dict[int, Argument] = {}

    def set_input(self, index: int, type: int, buffer: int, length: int) -> None:
        edge = self._unbound(self._compilation.input, self._inputs, index)
        self._inputs[index] = in_buffer(edge, type, buffer, length, self._is_padded)

    def set_output(self, index: int, type: int, buffer: int, length: int) -> None:
        edge = self._unbound(self._compilation.output, self._outputs, index)
        self._outputs[index] = in_buffer(edge, type, buffer, length, self._is_padded)
        self._output_bytes += length

    def set_input_from_memory(
        self, index: int, type: int, memory: Memory, offset: int, length: int
    ) -> None:
        edge = self._unbound(self._compilation.input, self._inputs, index)
        self._inputs[index] = in_memory(edge, type, memory, offset, length, self._is_padded)

    def set_output_from_memory(
        self, index: int, type: int, memory: Memory, offset: int, length: int
    ) -> None:
        edge = self._unbound(self._compilation.output, self._outputs, index)
        self._outputs[index] = bound = in_memory(
            edge, type, memory, offset, length, self._is_padded
        )
        self._output_bytes, self._uses_memories = self._output_bytes + bound.length, True

    def enable_padding(self, enable: bool) -> None:
        self._expect_preparing()
        if self._inputs or self._outputs:
            raise StateError("padding must be chosen before anything is bound")
        self._is_padded = enable

    def set_reusable(self, reusable: bool) -> None:
        self._expect_preparing()
        self._is_reusable = reusable

    def set_measure_timing(self, measure: bool) -> None:
        self._compilation.expect_one_device()
        self._expect_preparing()
        self._is_measured = measure

    def set_timeout(self, nanoseconds: int) -> None:
        self._compilation.expect_one_device()
        self._expect_preparing()
        self._timeout_ns = nanoseconds

    def set_loop_timeout(self, nanoseconds: int) -> None:
        """Unlike the other timeouts, this one cannot be lifted: zero leaves a loop no time."""
        self._expect_preparing()
        self._loop_timeout_ns = min(max(nanoseconds, 1), _LONGEST_LOOP_NS)

    def compute(self) -> None:
        self._begin()
        self._compute()

    def burst_compute(self, burst: Burst) -> None:
        if burst.compilation is not self._compilation:
            raise InputError("the burst and the execution are of different compilations")
        if not burst.turn.acquire(blocking=False):
            raise StateError("the burst is running another execution")
        try:
            self.compute()
        finally:
            burst.turn.release()

    def start(self) -> Event:
        return self._start((), 0, is_fenced=False)

    def start_after(self, dependencies: Sequence[Event], timeout_ns: int) -> Event:
        if timeout_ns:
            self._compilation.expect_one_device()
        for output in self._outputs.values():
            if output.address and not output.edge.size_of(output.extents):
                raise InputError("a computation behind fences needs outputs of known shapes")
        return self._start(dependencies, timeout_ns, is_fenced=True)

    def output_rank(self, index: int, rank: int) -> ResultCode | None:
        pointers.write("I", rank, len(self._shape(index)))
        return ResultCode.OUTPUT_INSUFFICIENT_SIZE if index in self._short else None

    def output_dimensions(self, index: int, dimensions: int) -> ResultCode | None:
        if not (shape := self._shape(index)):
            raise InputError(f"output {index} is a scalar")
        pointers.write("I", dimensions, *shape)
        return ResultCode.OUTPUT_INSUFFICIENT_SIZE if index in self._short else None

    def duration(self, code: int, result: int) -> None:
        kind = pointers.member(DurationCode, code)
        pointers.write("Q", result, _NOT_AVAILABLE)
        if self._computing.locked() or self._shapes is None or self._timing is None:
            raise StateError("no computation has succeeded with its timing measured")
        seconds = self._timing.hardware if kind.name.endswith("HARDWARE") else self._timing.driver
        if seconds is not None:
            seconds += 0 if kind.name.startswith("FENCED") else self._seconds_waited
            pointers.write("Q", result, round(seconds * 1e9))

    def free(self) -> None:
        if not self._computing.locked():
            LIVE.pop(self.number, None)

    def _begin(self) -> None:
        """Enter the state of computation, which `_compute` leaves."""
        if not self._computing.acquire(False):
            raise StateError("the execution is computing")
        if not self._is_preparing and not self._is_reusable:
            self._computing.release()
            raise StateError("the execution has been used", remedy="make it reusable beforehand")
        self._is_preparing, self._shapes, self._timing = False, None, None
        compilation = self._compilation
        bound = len(self._inputs) + len(self._outputs)
        if bound < len(compilation.inputs) + len(compilation.outputs):
            self._computing.release()
            raise InputError("an input or an output is not bound")

    def _start(self, dependencies: Sequence[Event], timeout_ns: int, is_fenced: bool) -> Event:
        self._begin()
        started = perf_counter()
        try:
            return events.in_background(
                lambda: self._compute(dependencies, timeout_ns, started), is_fenced
            )
        except Error:
            self._computing.release()
            raise

    def _compute(
        self, dependencies: Sequence[Event] = (), fenced_timeout_ns: int = 0, started: float = 0.0
    ) -> None:
        """`started` is given on a thread of its own: it is when the program asked."""
        try:
            timeout = self._timeout_ns / 1e9 or None
            if started:
                timeout = self._wait(dependencies, fenced_timeout_ns, started)
            if self._compilation.folder is None:
                self._run(timeout)
            else:
                with self._compilation.caching():
                    self._run(timeout)
        finally:
            for output in self._outputs.values() if self._uses_memories else ():
                if output.memory and output.memory.roles:
                    output.memory.is_initialized = self._shapes is not None and not self._short
            self._computing.release()

    def _wait(self, dependencies: Sequence[Event], timeout_ns: int, started: float) -> float | None:
        """Gives the seconds that are then left for the computation, if they are limited."""
        for dependency in dependencies:
            try:
                dependency.wait()
            except Error as error:
                raise Error(f"an event that it waited for failed: {error.cause}") from None
        waited = perf_counter() - started
        self._seconds_waited = waited if dependencies else 0.0
        limits = [timeout_ns / 1e9] if timeout_ns else []
        limits += [self._timeout_ns / 1e9 - waited] if self._timeout_ns else []
        return min(limits, default=None)

    def _run(self, timeout: float | None) -> None:
        inputs = [self._inputs[index].read() for index in range(len(self._inputs))]
        is_plain = timeout is None and self._loop_timeout_ns == _DEFAULT_LOOP_NS
        if is_plain and not self._is_measured and self._output_bytes <= _MOST_COPIED:
            results = self._compilation.compiled.run(*inputs)
            self._conclude([result.shape for result in results])
            for index, output in self._outputs.items():
                if output.address:
                    result = results[index]
                    array_at(output.address, result.shape, result.dtype)[...] = result
        else:
            self._conclude(self._run_in_place(inputs, timeout))

    def _run_in_place(self, inputs: list[Array | None], timeout: float | None) -> _Shapes:
        compilation, is_usual = self._compilation, self._loop_timeout_ns == _DEFAULT_LOOP_NS
        idle = compilation.idle if is_usual else []
        try:
            execution = idle.pop()
        except IndexError:
            execution = compilation.compiled.execution(self._loop_timeout_ns / 1e9)
        try:
            for index, output in self._outputs.items():
                execution.set_output(index, output.room())
            for index, array in enumerate(inputs):
                execution.set_input(index, array)
            with suppress(OutputSizeError):
                execution.compute(timeout)
                self._timing = execution.timing if self._is_measured else None
            return [execution.output_shape(index) for index in range(len(self._outputs))]
        finally:
            idle.append(execution)

    def _conclude(self, shapes: _Shapes) -> None:
        self._short = [i for i, output in self._outputs.items() if not output.holds(shapes[i])]
        self._shapes = shapes
        if self._short:
            cause = f"the buffers of the outputs {self._short} are too small"
            raise Error(cause, code=ResultCode.OUTPUT_INSUFFICIENT_SIZE)

    def _shape(self, index: int) -> tuple[int, ...]:
        shapes = self._shapes
        if shapes is None or self._computing.locked():
            raise StateError("the computation has not ended, or has failed")
        if not 0 <= index < len(shapes):
            raise InputError(f"there is no output {index}: the model has {len(shapes)}")
        return shapes[index]

    def _unbound(self, find: Callable[[int], Edge], bound: dict[int, Argument], index: int) -> Edge:
        self._expect_preparing()
        if index in bound:
            raise StateError(f"index {index} is bound already")
        return find(index)

    def _expect_preparing(self) -> None:
        if not self._is_preparing:
            raise StateError("the execution has been started, so it cannot change")
