"""A compiled step, and calling it. This is all that a warm start imports of the CPU device."""

from __future__ import annotations

import array
import copy
import ctypes
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from functools import partial

import numpy as np

from ranvier.devices.protocol import Control, Sample, stopped
from ranvier.graph import dims
from ranvier.graph.errors import Error, loop_timed_out
from ranvier.graph.lazy import cached_property
from ranvier.graph.origin import Origin
from ranvier.graph.types import Array, DType, i64
from ranvier.native.builtin import API, Builtin, TakerWord, copying
from ranvier.native.frame import MOST_KEPT_BYTES, Slot, Status
from ranvier.native.image import HeapFunctions, Image
from ranvier.native.memory import (
    Code,
    address_of,
    data_address,
    function_address,
    out_of_memory,
    pages,
)
from ranvier.native.pool import HEAP, POOL, SERVICES, offer_worker
from ranvier.native.systems.conventions import Service

_ON_HEAP = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
_POLL = ctypes.CFUNCTYPE(ctypes.c_int)
_CLOCK = SERVICES[Service.CLOCK], SERVICES[Service.TICKS_PER_SECOND]
_ROW = ctypes.c_int64 * 2
_ROW_BYTES = ctypes.sizeof(_ROW)
# A result keeps a block of up to this many times its size.
_MOST_WASTE = 2


class CpuExecutable:
    # A launch never raises, writes the bound arrays, and watches the deadline itself.
    is_direct = True

    def __init__(self, image: Image) -> None:
        self.image, self.in_place, self.constants = image, image.in_place, image.constants
        self.weights = image.weights

    def __reduce__(self) -> tuple[type[CpuExecutable], tuple[Image]]:
        return CpuExecutable, (self.image,)

    @cached_property
    def code(self) -> Code:
        image, code = self.image, Code(self.image.code)
        if image.builtins:
            copying.offer(code, image.builtins)
        if image.worker_offset is not None:
            offer_worker(code, image.worker_offset)
        if image.heap:
            # There may be no later run to find that this one's memory is no longer wanted.
            weakref.finalize(self, _on_heap, code, image.heap.settle, [True]).atexit = False
        return code

    @cached_property
    def weight_addresses(self) -> Array:
        # The store may move a weight to the cache later, so the arrays are kept too.
        self._weight_arrays = [weight.array for weight in self.weights]
        return np.array(list(map(data_address, self._weight_arrays)), np.int64)

    @cached_property
    def found_symbols(self) -> list[tuple[str, int]]:
        """The symbols that a run gives values to, and their words in the frame."""
        image = self.image
        found = (name for name in image.symbols if name not in image.free_symbols)
        return [(name, image.symbols[name]) for name in found if not name.startswith("step#")]

    def workspace(self, control: Control) -> CpuWorkspace:
        return CpuWorkspace(self, control)


class CpuWorkspace:
    def __init__(self, executable: CpuExecutable, control: Control) -> None:
        # The executable keeps its code mapped.
        self.executable, self._code = executable, executable.code
        self.image = image = executable.image
        self.control = control
        self.interruptions: list[BaseException] = []
        extents = sum(len(type.shape) for type, buffer in image.outputs if buffer is not None)
        self.table = (
            ctypes.c_int64 * (2 * (image.growing_buffers + len(image.probes)) + extents)
        )()
        self._sizes: dict[str, int] = {}
        signals = _signals(self.interruptions)
        next(signals)
        # It does not refer to the workspace, so dropping that frees its memory at once.
        self._poll = _POLL(signals.__next__)
        start = self._code.address
        assert image.builtins
        self.builtin = Builtin(b"launch", self._code, image.builtins.launch)
        self.words = words = array.array("q", bytes(8 * Slot.FIRST_TENSOR))
        words[Slot.STEP] = start + (image.heap.run if image.heap else image.entry_offset)
        words[Slot.PYTHON] = API
        words[Slot.CONSTANTS] = data_address(image.constants)
        words[Slot.WEIGHTS] = data_address(executable.weight_addresses)
        words[Slot.CONTROL] = ctypes.addressof(control)
        words[Slot.CLOCK], words[Slot.TICKS_PER_SECOND] = _CLOCK
        words[Slot.POLL] = function_address(self._poll)
        words[Slot.POOL], words[Slot.HEAP] = POOL, HEAP
        words[Slot.TABLE] = ctypes.addressof(self.table)
        if image.arena_bytes > MOST_KEPT_BYTES:
            words[Slot.BORROWED_ARENA_BYTES] = image.arena_bytes
        else:
            self._arena = pages(image.arena_bytes)
            words[Slot.ARENA] = address_of(self._arena)
        if image.heap:
            words[Slot.GROW] = start + image.heap.grow
            kept = sum(output.buffer is not None for output in image.outputs)
            words[Slot.TEMPORARIES] = image.growing_buffers - kept
            rows = _rows(self.table, image.growing_buffers)
            weakref.finalize(self, _on_heap, self._code, image.heap.release, rows).atexit = False

    @cached_property
    def takers(self) -> dict[int, Callable[[], Array | None]]:
        """By their numbers, what gives each output in a growing buffer as a new array.

        A large one can be taken only once after a launch, and is then None.
        """
        image, takers = self.image, {}
        next_extent = 2 * (image.growing_buffers + len(image.probes))
        for number, ((dtype, shape), buffer) in enumerate(image.outputs):
            if buffer is None:
                continue
            assert image.builtins and image.builtins.take is not None
            row = _ROW.from_buffer(self.table, _ROW_BYTES * buffer)
            extents = (ctypes.c_int64 * len(shape)).from_buffer(self.table, 8 * next_extent)
            next_extent += len(shape)
            take_block = partial(_take_block, self._code, image.heap, row, extents, dtype)
            words = np.empty(TakerWord.COUNT, i64)
            words[TakerWord.API], words[TakerWord.OTHERWISE] = API, id(take_block)
            words[TakerWord.DTYPE], words[TakerWord.RANK] = id(dtype), len(shape)
            words[TakerWord.EXTENTS] = ctypes.addressof(extents)
            words[TakerWord.ROW] = ctypes.addressof(row)
            take = Builtin(b"take", self._code, image.builtins.take)
            takers[number] = take.bound_to(words, take_block)
        return takers

    def bind(
        self, inputs: Sequence[Array], outputs: Sequence[Array | None], sizes: dict[str, int]
    ) -> CpuCall:
        self._sizes = sizes
        return CpuCall(self, inputs, outputs, sizes)

    def samples(self) -> list[Sample]:
        counters = self.table[2 * self.image.growing_buffers :]
        samples = []
        for number, probe in enumerate(self.image.probes):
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
        self._workspace, self._sizes, self.takers = workspace, sizes, workspace.takers
        # Each launch reads this list, whose length must not change.
        self.arrays = arrays = [*inputs, *outputs]
        words = [0] * len(arrays) + [sizes.get(name, 0) for name in workspace.image.symbols]
        self._frame = workspace.words + array.array("q", words)
        self._frame[Slot.ARRAYS] = id(arrays)
        frame = np.frombuffer(self._frame, i64)
        self.launch: Callable[[], int] = workspace.builtin.bound_to(frame, arrays)
        self.replace: Callable[[int, Array | None], None] = arrays.__setitem__

    def failure(self, status: int) -> BaseException:
        workspace = self._workspace
        if status == Status.STOPPED:
            return stopped()
        if status == Status.INTERRUPTED:
            return workspace.interruptions.pop() if workspace.interruptions else KeyboardInterrupt()
        if status == Status.OUT_OF_MEMORY:
            return out_of_memory(self._frame[Slot.WANTED_BYTES])
        failure = workspace.image.failures[status - Status.FIRST_FAILURE]
        if isinstance(failure, Origin):
            return loop_timed_out(workspace.control.loop_timeout_ns / 1e9, failure)
        if isinstance(failure, Error):
            return copy.copy(failure)
        return failure.violation(self._sizes | self._found_sizes())

    def results(self) -> list[Array]:
        self._sizes.update(self._found_sizes())
        first = len(self.arrays) - len(self._workspace.image.outputs)
        for number, take in self.takers.items():
            if (taken := take()) is not None:
                self.arrays[first + number] = taken
        return self.arrays[first:]  # type: ignore[return-value]

    def _found_sizes(self) -> dict[str, int]:
        return {name: self._frame[word] for name, word in self._workspace.executable.found_symbols}


def _take_block(
    code: Code,
    heap: HeapFunctions | None,
    row: ctypes.Array[ctypes.c_int64],
    extents: ctypes.Array[ctypes.c_int64],
    dtype: DType,
) -> Array | None:
    """The array takes the row's block with it, and returns it to the heap when it is dropped."""
    address, capacity = row
    if not address:
        return None
    block = (ctypes.c_char * capacity).from_address(address)
    result: Array = np.ndarray(tuple(extents), dtype, memoryview(block))
    if heap is None:
        return result.copy()
    row[:] = [0, 0]
    release = code, heap.release, _rows(_ROW(address, capacity), 1)
    weakref.finalize(block, _on_heap, *release).atexit = False
    return result if _MOST_WASTE * result.nbytes >= capacity else result.copy()


def _rows(table: ctypes.Array[ctypes.c_int64], count: int) -> Iterator[int]:
    """The addresses of the growing buffers' rows. The iterator keeps the table alive."""
    return (ctypes.addressof(table) + _ROW_BYTES * number for number in range(count))


def _on_heap(code: Code, offset: int, arguments: Iterable[int]) -> None:
    function = _ON_HEAP(code.address + offset)
    for argument in arguments:
        function(HEAP, argument)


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
