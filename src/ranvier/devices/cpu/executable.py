"""A compiled step, and calling it. This is all that a warm start imports of the CPU device."""

from __future__ import annotations

import copy
import ctypes
import mmap
from collections.abc import Generator, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ranvier.devices.protocol import Control, Sample
from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.graph.errors import DeadlineError, DeviceError, Error, ResultCode, loop_timed_out
from ranvier.graph.origin import Origin
from ranvier.graph.types import Array, TensorType
from ranvier.native.frame import SLACK, Slot, Status
from ranvier.native.memory import Code, address_of, function_address, libc, pages

if TYPE_CHECKING:
    from ranvier.graph.facts import Requirement

_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)
_GROW = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)
_POLL = ctypes.CFUNCTYPE(ctypes.c_int)
_CLOCK = function_address(libc.clock_gettime)


class Output(NamedTuple):
    type: TensorType
    # The growing buffer that holds it, if the caller cannot know its size.
    buffer: int | None


class Probe(NamedTuple):
    """A launch whose time is counted."""

    kernel: str
    origins: tuple[Origin, ...]
    multiply_accumulates: Dim
    bytes_moved: Dim


class CpuExecutable(NamedTuple):
    code: bytes
    entry_offset: int
    worker_offset: int
    threads: int
    constants: Array
    arena_bytes: int
    growing_buffers: int
    free_symbols: frozenset[str]
    # Each symbol's word in the frame.
    symbols: dict[str, int]
    outputs: tuple[Output, ...]
    failures: tuple[Error | Requirement | Origin, ...]
    probes: tuple[Probe, ...]
    in_place: tuple[tuple[int, int], ...]

    def workspace(self, control: Control) -> CpuWorkspace:
        return CpuWorkspace(self, control)


class CpuWorkspace:
    def __init__(self, executable: CpuExecutable, control: Control) -> None:
        self.executable, self.control = executable, control
        self.buffers: dict[int, mmap.mmap] = {}
        self.interruptions: list[BaseException] = []
        self._code, self._arena = Code(executable.code), pages(executable.arena_bytes)
        rows = executable.growing_buffers + len(executable.probes)
        self._table = (ctypes.c_int64 * (2 * rows))()
        self._sizes: dict[str, int] = {}
        signals = _signals(self.interruptions)
        next(signals)
        # Neither refers to the workspace, so dropping it frees its memory at once.
        self._callbacks = _GROW(partial(_grow, self.buffers, self._table)), _POLL(signals.__next__)
        self.entry = _ENTRY(self._code.address + executable.entry_offset)
        self.words = [0] * Slot.FIRST_TENSOR
        self.words[Slot.CONSTANTS] = executable.constants.ctypes.data
        self.words[Slot.ARENA] = address_of(self._arena)
        self.words[Slot.CONTROL] = ctypes.addressof(control)
        self.words[Slot.GROW], self.words[Slot.POLL] = map(function_address, self._callbacks)
        self.words[Slot.CLOCK] = _CLOCK
        self.words[Slot.TABLE] = ctypes.addressof(self._table)
        if executable.threads > 1:
            from ranvier.native.pool import POOL

            POOL.staff(executable.threads, self._code, executable.worker_offset)
            self.words[Slot.POOL] = POOL.address

    def bind(
        self, inputs: Sequence[Array], outputs: Sequence[Array | None], sizes: dict[str, int]
    ) -> CpuCall:
        self._sizes = sizes
        return CpuCall(self, inputs, outputs, sizes)

    def samples(self) -> list[Sample]:
        counters = self._table[2 * self.executable.growing_buffers :]
        samples = []
        for number, probe in enumerate(self.executable.probes):
            runs, nanoseconds = counters[2 * number : 2 * number + 2]
            work = dims.evaluate((probe.multiply_accumulates, probe.bytes_moved), self._sizes)
            cost = runs, nanoseconds / 1e9, "seconds"
            samples.append(Sample(probe.kernel, probe.origins, *cost, *(work or (0, 0))))
        return samples


class CpuCall:
    def __init__(
        self,
        workspace: CpuWorkspace,
        inputs: Sequence[Array],
        outputs: Sequence[Array | None],
        sizes: dict[str, int],
    ) -> None:
        self._workspace, self._sizes = workspace, sizes
        self._inputs, self._outputs = [*inputs], [*outputs]
        words = workspace.words + [0 if a is None else a.ctypes.data for a in (*inputs, *outputs)]
        words += [sizes.get(name, 0) for name in workspace.executable.symbols]
        self._frame = (ctypes.c_int64 * len(words))(*words)
        self.launch = partial(workspace.entry, ctypes.c_void_p(ctypes.addressof(self._frame)))

    def failure(self, status: int) -> BaseException:
        workspace = self._workspace
        if status == Status.STOPPED:
            return DeadlineError("the run was stopped")
        if status == Status.INTERRUPTED:
            return workspace.interruptions.pop() if workspace.interruptions else KeyboardInterrupt()
        if status == Status.OUT_OF_MEMORY:
            return DeviceError(
                "there is no memory for a tensor",
                remedy="use a smaller input",
                code=ResultCode.OUT_OF_MEMORY,
            )
        failure = workspace.executable.failures[status - Status.FIRST_FAILURE]
        if isinstance(failure, Origin):
            return loop_timed_out(workspace.control.loop_timeout_ns / 1e9, failure)
        if isinstance(failure, Error):
            return copy.copy(failure)
        return failure.violation(self._all_sizes())

    def results(self) -> list[Array]:
        executable, results = self._workspace.executable, []
        if len(executable.symbols) > len(executable.free_symbols):
            self._sizes.update(self._all_sizes())
        for array, (type, buffer) in zip(self._outputs, executable.outputs, strict=True):
            if buffer is not None:
                shape = dims.evaluate(type.shape, self._sizes)
                assert shape is not None
                array = np.ndarray(shape, type.dtype, self._workspace.buffers[buffer])
            assert array is not None
            results.append(array)
        return results

    def _all_sizes(self) -> dict[str, int]:
        symbols = self._workspace.executable.symbols
        return {
            name: self._frame[word]
            for name, word in symbols.items()
            if not name.startswith("step#")
        }


def _grow(
    buffers: dict[int, mmap.mmap], table: ctypes.Array[ctypes.c_int64], number: int, nbytes: int
) -> None:
    # Untouched pages are free, so room to spare costs nothing and saves growing again.
    capacity = 2 * nbytes + mmap.PAGESIZE - SLACK
    try:
        buffers[number] = pages(capacity + SLACK)
    except OSError:
        return
    table[2 * number : 2 * number + 2] = [address_of(buffers[number]), capacity]


def _signals(interruptions: list[BaseException]) -> Generator[int, None, None]:
    """Gives 1 when a signal's handler has raised.

    Python runs handlers as soon as it enters any code. A generator is entered inside its `try`,
    so it can catch what a plain callback would lose.
    """
    status = 0
    while True:
        try:
            while True:
                yield status
                status = 0
        except GeneratorExit:
            return
        except BaseException as error:
            interruptions.append(error)
            status = 1
