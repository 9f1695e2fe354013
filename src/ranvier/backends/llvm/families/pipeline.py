"""Runs a chain of layers a few rows at a time, so that the tensors between them stay in cache.

Each tensor in between shrinks to a window of rows that slides down the image. The layers' kernels
know nothing of this: they get a range of rows, and addresses moved so that those rows fall inside
the window. Each thread takes a strip of the last layer's rows, with windows of its own.
A "row" may also be one matrix of a stack, which makes attention run head by head.

One kernel serves every chain: it reads the chain from its arguments, which takes no time beside
the layers themselves.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from ranvier.backends.llvm.body import Body
from ranvier.backends.llvm.codegen.values import Ptr
from ranvier.backends.llvm.families.loop import COUNT, PITCH, RUN, Runs
from ranvier.backends.llvm.family import Family
from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.graph.types import u8

_COPY = Runs(u8, fills=False)
ROWS = dims.symbol("rows")


class Header(NamedTuple):
    """The slots that follow the address of the windows. Then come the stages and the windows."""

    links: Dim
    rows_at_a_time: Dim
    bytes_per_thread: Dim
    # How many slots there are in all.
    slots: Dim


class Stage(NamedTuple):
    """A layer whose rows are each `work` units. All else numbers a slot of the pipeline's."""

    work: Dim
    function: Dim
    words: Dim
    source: Dim
    result: Dim


class Window(NamedTuple):
    """What a `Link` of the schedule comes to. It holds `capacity` rows from byte `start` on."""

    start: Dim
    capacity: Dim
    pitch: Dim
    # The producer's first byte, the row that this is in, its rows, and the bytes of each.
    written: Dim
    first_written: Dim
    rows: Dim
    length: Dim
    read: Dim
    first_read: Dim
    stride: Dim
    reach: Dim
    # The slots of the function that fills the border (zero without one) and of its value.
    filler: Dim
    fill: Dim
    # The exponent of the value's size.
    fill_shift: Dim


class _Progress(NamedTuple):
    """The rows that a layer is to compute next, and those that its window holds."""

    begin: Ptr
    end: Ptr
    top: Ptr
    bottom: Ptr


FIRST_STAGE = 2 + len(Header._fields)


@dataclass(frozen=True)
class Pipeline(Family):
    """It has room for a copy of this many slots, which each thread changes for itself."""

    room: int
    rows: Dim = ROWS

    @property
    def work(self) -> Dim:
        return self.rows

    @property
    def callees(self) -> tuple[Family, ...]:
        return (_COPY,)

    def emit(self, body: Body) -> None:
        k, chain = body.k, _Chain(body, self.room)
        links, at_a_time = chain.header.links, chain.header.rows_at_a_time
        with k.loop(0, links) as i:
            window, progress = chain.window(i), chain.progress(i)
            left = window.written - window.first_written * window.pitch
            right = left + window.length
            chain.fill(window, 0, left, window.capacity)
            chain.fill(window, right, window.pitch - right, window.capacity)
            progress.top.store(0)
            progress.bottom.store(0)
        with k.loop(body.begin, body.end, at_a_time, runs=True) as first:
            chain.want(links, first, dims.minimum(first + at_a_time, body.end))
            with k.loop(0, links) as back:
                chain.slide(links - 1 - back)
            with k.loop(0, links + 1) as i:
                stage, (begin, end) = chain.stage(i), chain.wanted(i)
                with k.when(begin < end):
                    part = begin * stage.work, end * stage.work
                    function, words = chain.pointer(stage.function), chain.slots + stage.words
                    k.call(function, words, *part, body.share)


class _Chain:
    def __init__(self, body: Body, room: int) -> None:
        self._k = k = body.k
        self.header = Header(*self._read(k.words + 2, len(Header._fields)))
        self._windows = body.pointer(1, u8) + body.share * self.header.bytes_per_thread
        self.slots = k.stack(k.word, room)
        # A stage takes more slots than its progress does.
        self._progress = k.stack(k.word, room)
        with k.loop(1, self.header.slots + 1) as slot:
            (self.slots + slot).store((k.words + slot).load())

    def stage(self, i: Dim) -> Stage:
        size = len(Stage._fields)
        return Stage(*self._read(self.slots + (FIRST_STAGE + i * size), size))

    def window(self, i: Dim) -> Window:
        first, size = (
            FIRST_STAGE + (self.header.links + 1) * len(Stage._fields),
            len(Window._fields),
        )
        return Window(*self._read(self.slots + (first + i * size), size))

    def progress(self, i: Dim) -> _Progress:
        size = len(_Progress._fields)
        return _Progress(*(self._progress + (i * size + field) for field in range(size)))

    def pointer(self, slot: Dim) -> Ptr:
        return (self.slots + slot).load_pointer(u8)

    def wanted(self, i: Dim) -> list[Dim]:
        return self._read(self.progress(i).begin, 2)

    def want(self, i: Dim, begin: Dim, end: Dim) -> None:
        self.progress(i).begin.store(self._k.index(begin))
        self.progress(i).end.store(self._k.index(end))

    def slide(self, i: Dim) -> None:
        """Move a window to the rows that its reader wants, and want those that it lacks."""
        k, window, progress = self._k, self.window(i), self.progress(i)
        (begin, end), (top, bottom) = self.wanted(i + 1), self._read(progress.top, 2)
        with k.when(end > begin):
            highest = begin * window.stride + window.first_read
            progress.top.store(k.index(highest))
            progress.bottom.store(
                k.index(highest + (end - begin - 1) * window.stride + window.reach)
            )
        low, high = self._read(progress.top, 2)
        start, pitch = self._windows + window.start, window.pitch
        fresh = k.let(dims.maximum(bottom, low))
        with k.when(low > top):
            _run(
                k.function(_COPY.name),
                start + (low - top) * pitch,
                start,
                fresh - low,
                pitch,
                pitch,
            )
        first, last = window.first_written, window.first_written + window.rows
        for begin, end in ((fresh, dims.minimum(first, high)), (dims.maximum(fresh, last), high)):
            self.fill(window, (begin - low) * pitch, pitch, end - begin)
        self.want(
            i, *(dims.minimum(dims.maximum(row, first), last) - first for row in (fresh, high))
        )
        origin = start + -low * pitch
        (self.slots + self.stage(i).result).store_pointer(origin + window.written)
        (self.slots + self.stage(i + 1).source).store_pointer(origin + window.read)

    def fill(self, window: Window, offset: Dim, nbytes: Dim, rows: Dim) -> None:
        k = self._k
        with k.when(window.filler > 0):
            shift = k.index(window.fill_shift)
            run, pitch = (k.symbol(k.index(size) >> shift) for size in (nbytes, window.pitch))
            start = self._windows + (window.start + offset)
            _run(self.pointer(window.filler), self.pointer(window.fill), start, rows, run, pitch)

    def _read(self, first: Ptr, count: int) -> list[Dim]:
        return [self._k.symbol((first + i).load()) for i in range(count)]


def _run(function: Ptr, source: Ptr, destination: Ptr, count: Dim, run: Dim, pitch: Dim) -> None:
    """Call a `Runs` kernel. They all have the same symbols."""
    k, sizes = source.k, {str(COUNT): count, str(RUN): run, str(PITCH): pitch}
    with k.when(count > 0):
        words = k.stack(k.word, len(sizes) + 3) + len(sizes)
        for position, name in enumerate(_COPY.symbols):
            (words + (-1 - position)).store(k.index(sizes[name]))
        (words + 1).store_pointer(source)
        (words + 2).store_pointer(destination)
        k.call(function, words, 0, 1, 0)
