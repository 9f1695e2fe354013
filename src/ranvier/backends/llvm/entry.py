"""Generates the function that runs a whole schedule: `status entry(word *frame)`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import NamedTuple

from ranvier.backends.llvm.body import FAULT_SLOT, Body
from ranvier.backends.llvm.codegen.kernel import Kernel
from ranvier.backends.llvm.codegen.target import Target
from ranvier.backends.llvm.codegen.values import Ptr, Vec
from ranvier.backends.llvm.family import Family
from ranvier.backends.llvm.launches import Launch, launch_of
from ranvier.backends.llvm.parallel import SHARE_OUT, may_be_shared
from ranvier.backends.llvm.system import Clock
from ranvier.graph import dims
from ranvier.graph.dims import Condition, Dim, typical
from ranvier.graph.errors import LimitError
from ranvier.graph.ir import Graph
from ranvier.graph.limits import MAX_TENSOR_BYTES
from ranvier.graph.types import TensorType, boolean, f64, i32, i64, u8
from ranvier.native.frame import Slot, Status
from ranvier.native.image import Failure
from ranvier.schedule import statements
from ranvier.schedule.scheduler import Schedule
from ranvier.schedule.statements import Address, Block, Move, Statement, Storage, Work

ENTRY = "ranvier_entry"
# After about this much work, the step looks at whether it should stop.
_WATCH_PICOSECONDS = 200_000_000
_POLL_NANOSECONDS = 100_000_000
_STEPS_PER_POLL = 256
# Its place in a `Control`.
_THREADS_WORD = 3
# The words of a `Control`.
_STOP, _LOOP_TIMEOUT, _DEADLINE = range(3)


class EntryOptions(NamedTuple):
    threads: int = 1
    # Count each launch's runs and clock time in the table, after the growing buffers.
    profile: bool = False
    # Without a host there is no control block, clock or poll, so nothing stops a run.
    hosted: bool = True
    # Whether large constants are in the store of weights, and not among the step's own.
    has_store: bool = False


class Entry(NamedTuple):
    module: str
    # Each symbol's word in the frame.
    symbols: dict[str, int]
    failures: list[Failure]
    launches: list[Launch]


def generate_entry(
    target: Target, graph: Graph, schedule: Schedule, options: EntryOptions
) -> Entry:
    block, tensors = schedule.block, len(graph.inputs) + len(graph.outputs)
    writer = _Writer(
        Kernel(target, ENTRY), block, tensors, schedule.layout.growing_buffers, options
    )
    for name in sorted(graph.free_symbols):
        writer.symbol(name)
    if options.hosted:
        (writer.k.words + Slot.NEXT_POLL).store(0)
        _stop_if_asked(writer.k)
    writer.block(block)
    outputs = zip(graph.outputs, schedule.outputs, strict=True)
    writer.report_shapes([y.shape for y, buffer in outputs if buffer.storage is Storage.GROWING])
    return Entry(str(writer.k.finish()), writer.symbols, writer.failures, writer.launches)


@dataclass(frozen=True)
class Watch(Family):
    """Stop if asked to, and now and then let Python see signals. Its words are the frame."""

    def emit(self, body: Body) -> None:
        k = body.k
        _stop_if_asked(k)
        now, due = Clock(k.words + Slot.CLOCK).nanoseconds(), k.words + Slot.NEXT_POLL
        with k.when(now > due.load()):
            poll = (k.words + Slot.POLL).load_pointer(u8)
            with k.when(due.load() > 0), k.when(k.call(poll).cast(i32).compare("!=", 0)):
                k.leave(Status.INTERRUPTED)
            due.store(now + _POLL_NANOSECONDS)


WATCH = Watch()


def _stop_if_asked(k: Kernel) -> None:
    control = (k.words + Slot.CONTROL).load_pointer(i64)
    with k.when((control + _STOP).load().compare("!=", 0)):
        k.leave(Status.STOPPED)
    deadline = (control + _DEADLINE).load()
    with k.when(deadline > 0), k.when(Clock(k.words + Slot.CLOCK).nanoseconds() >= deadline):
        k.leave(Status.STOPPED)


class _Writer:
    def __init__(
        self, k: Kernel, block: Block, tensors: int, growing: int, options: EntryOptions
    ) -> None:
        self.k, self._tensors, self._growing, self._options = k, tensors, growing, options
        self.symbols: dict[str, int] = {}
        self.failures: list[Failure] = []
        self.launches: list[Launch] = []
        self._works = {id(s): launch_of(s) for s in statements.walk(block) if isinstance(s, Work)}
        launches = self._works.values()
        below = max((len(launch.kernel.symbols) for launch in launches), default=0)
        above = max((len(launch.addresses) for launch in launches), default=0) + 1
        self._arguments = k.stack(k.word, below + above) + below
        self._now = Clock(k.words + Slot.CLOCK).nanoseconds
        self._unwatched = 0
        self._thread_count: Vec | None = None
        self._addresses: dict[int, Ptr] = {}
        # The sizes, and the places with their sizes, that earlier statements have seen to.
        self._reserved: set[Dim | tuple[int, Dim]] = set()

    def symbol(self, name: str) -> Ptr:
        """Symbols live in the frame, where the caller finds those that data bound."""
        if name not in self.symbols:
            self.symbols[name] = Slot.FIRST_TENSOR + self._tensors + len(self.symbols)
            self.k.bind(name, self.k.words + self.symbols[name])
        return self.k.words + self.symbols[name]

    def block(self, block: Block) -> None:
        self._forget()
        for statement in block:
            self._statement(statement)
            if isinstance(statement, statements.Assign | statements.ReadSizes):
                self._forget()
        self._forget()

    def report_shapes(self, shapes: list[dims.Shape]) -> None:
        """The extents of the outputs in growing buffers go at the table's end."""
        counters = len(self.launches) if self._options.profile else 0
        for position, extent in enumerate(chain(*shapes)):
            (self._table_row(self._growing + counters) + position).store(self.k.index(extent))

    def _forget(self) -> None:
        """Symbols may have new values, so what was worked out from them no longer holds."""
        self._reserved.clear()
        self.k.forget()

    def _statement(self, statement: Statement) -> None:
        k = self.k
        match statement:
            case Move(_, source, destination, overwrites=True):
                read, written = (self._address(end).as_word() for end in (source, destination))
                # Only the caller can make two buffers one.
                may_coincide = source.buffer and source.buffer.storage is Storage.CALLER
                with k.when(read.compare("!=", written) if may_coincide else True):
                    self._launch(self._works[id(statement)])
            case statements.Task() | Move() | statements.Pipeline():
                self._launch(self._works[id(statement)])
            case statements.Reserve(buffer) if buffer.storage is Storage.GROWING:
                self._reserve(statement)
            case statements.Assign(sizes):
                for target, value in [(target, k.index(dim)) for target, dim in sizes.items()]:
                    self.symbol(str(target)).store(value)
            case statements.ReadSizes(targets, address, dtype, error):
                for position, target in enumerate(targets):
                    value = (self._address(address).of(dtype) + position).load().cast(i64)
                    low, high = target.range
                    low = low if dtype.kind == "i" else max(low, 0)
                    self._fail_if((value < low) | (value > high), error)
                    self.symbol(str(target)).store(value.cast(k.word))
            case statements.WriteSizes(contents, address, dtype):
                for position, dim in enumerate(contents):
                    (self._address(address).of(dtype) + position).store(k.index(dim).cast(dtype))
            case statements.Require(condition, failure):
                self._fail_if(~self._flag(condition), failure)
            case statements.Branch(flag, then, otherwise):
                taken = self._flag(flag)
                for condition_met, block in ((taken, then), (~taken, otherwise)):
                    with k.when(condition_met):
                        self.block(block)
            case statements.Repeat():
                self._repeat(statement)
            case statements.Count(counter, steps, body):
                with k.loop(0, steps) as step:
                    self.symbol(str(counter)).store(k.index(step))
                    if self._options.hosted:
                        with k.when(dims.equals(step % _STEPS_PER_POLL, _STEPS_PER_POLL - 1)):
                            self._watch()
                    self.block(body)

    def _launch(self, launch: Launch) -> None:
        k, kernel, arguments = self.k, launch.kernel, self._arguments
        for slot, address in enumerate(launch.addresses, 1):
            if slot in launch.functions:
                (arguments + slot).store_pointer(k.function(launch.functions[slot].name))
            elif address.buffer:
                (arguments + slot).store(self._address(address).as_word())
            else:
                (arguments + slot).store(k.index(address.offset))
        for position, name in enumerate(kernel.symbols):
            (arguments + (-1 - position)).store(k.index(launch.sizes[name]))
        if launch.fault:
            (arguments + FAULT_SLOT).store_pointer(k.words + Slot.FAULT)
            (k.words + Slot.FAULT).store(0)
        call = self._call(launch)
        # All else stays outside the branch, so that later launches can use the same sizes.
        with k.when(launch.size >= 1):
            started = self._now() if self._options.profile else None
            call()
            if started is not None:
                counters = self._table_row(self._growing).of(i64) + 2 * len(self.launches)
                counters.store(counters.load() + 1)
                (counters + 1).store((counters + 1).load() + self._now() - started)
        self.launches.append(launch)
        if launch.fault:
            self._fail_if((k.words + Slot.FAULT).load().compare("!=", 0), launch.fault)
        self._unwatched += typical(launch.picoseconds)
        if self._options.hosted and self._unwatched > _WATCH_PICOSECONDS:
            self._watch()

    def _call(self, launch: Launch) -> Callable[[], Vec]:
        k, kernel, threads = self.k, launch.kernel, self._options.threads
        function, work = k.function(kernel.name), dims.substitute(kernel.work, launch.sizes)
        if threads == 1 or not may_be_shared(work, kernel.granule, launch.picoseconds):
            return partial(k.call, function, self._arguments, 0, k.index(work), 0)
        job = function.as_word(), self._arguments.as_word(), k.index(work), kernel.granule
        sharing = self._threads(), k.index(launch.picoseconds)
        return partial(k.call, k.function(SHARE_OUT.name), self._slot(Slot.POOL), *job, *sharing)

    def _threads(self) -> Vec:
        """Code that was compiled ahead may be given fewer threads than it has room for."""
        with self.k.at_entry():
            if self._thread_count is None:
                given = (self._slot(Slot.CONTROL).of(i64) + _THREADS_WORD).load()
                most = self.k.constant(self._options.threads, i64)
                self._thread_count = (given > 0).select(given.minimum(most), most)
        return self._thread_count

    def _reserve(self, reserve: statements.Reserve) -> None:
        k, (buffer, type) = self.k, reserve
        if (buffer.place, type.nbytes) in self._reserved:
            return
        if type.nbytes not in self._reserved:
            self._check_size(type)
        self._reserved.update([type.nbytes, (buffer.place, type.nbytes)])
        row, needed = self._table_row(buffer.place), k.index(type.nbytes)
        with k.when((row + 1).load() <= needed):
            (k.words + Slot.WANTED_BYTES).store(needed)
            with k.when(k.call(self._slot(Slot.GROW), self._slot(Slot.HEAP), row, needed) > 0):
                k.leave(Status.OUT_OF_MEMORY)

    def _check_size(self, type: TensorType) -> None:
        # Floats cannot wrap round, however large the extents are.
        size = self.k.constant(type.dtype.itemsize, f64)
        for extent in type.shape:
            size = size * self.k.index(dims.maximum(extent, 1)).cast(f64)
        error = LimitError(f"a tensor of type {type} is over {MAX_TENSOR_BYTES:,} bytes")
        self._fail_if(size > MAX_TENSOR_BYTES, error)

    def _repeat(self, loop: statements.Repeat) -> None:
        k = self.k
        started = self._now() if self._options.hosted else None
        with k.forever() as leave_if:
            self.block(loop.condition)
            leave_if(~self._flag(loop.flag))
            if started is not None:
                timeout = (self._slot(Slot.CONTROL).of(i64) + _LOOP_TIMEOUT).load()
                self._watch()
                self._fail_if((timeout > 0) & (self._now() - started > timeout), loop.origin)
            self.block(loop.body)

    def _watch(self) -> None:
        k, self._unwatched = self.k, 0
        status = k.call(k.function(WATCH.name), k.words, 0, 1, 0)
        with k.when(status.compare("!=", 0)):
            k.leave(status)

    def _fail_if(self, condition: Vec, failure: Failure) -> None:
        with self.k.when(condition):
            self.k.leave(Status.FIRST_FAILURE + len(self.failures))
        self.failures.append(failure)

    def _slot(self, slot: int) -> Ptr:
        """The address in one of the frame's words, which stays as it is during a run."""
        if slot not in self._addresses:
            with self.k.at_entry():
                self._addresses[slot] = (self.k.words + slot).load_pointer(u8)
        return self._addresses[slot]

    def _table_row(self, number: int) -> Ptr:
        """A growing buffer's address, then its capacity."""
        return self._slot(Slot.TABLE).of(self.k.word) + 2 * number

    def _flag(self, flag: Address | Condition | bool) -> Vec:
        if isinstance(flag, Address):
            return self._address(flag).of(boolean).load()
        return self.k.holds(flag)

    def _address(self, address: Address) -> Ptr:
        buffer, offset = address
        assert buffer is not None
        if buffer.storage is Storage.CALLER:
            return self._slot(Slot.FIRST_TENSOR + buffer.place) + offset
        if buffer.storage is Storage.GROWING:
            return self._table_row(buffer.place).load_pointer(u8) + offset
        if buffer.storage is Storage.WEIGHT:
            addresses = self._slot(Slot.WEIGHTS).of(self.k.word)
            return (addresses + buffer.place).load_pointer(u8) + offset
        start = self._slot(Slot.ARENA if buffer.storage is Storage.ARENA else Slot.CONSTANTS)
        return start + (buffer.place + offset)
