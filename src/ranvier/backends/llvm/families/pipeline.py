"""Runs a chain of layers a few rows at a time, so that the tensors between them stay in cache.

Each tensor in between shrinks to a window of rows that slides down the image. The layers' kernels
know nothing of this: they get a range of rows, and addresses moved so that those rows fall inside
the window. Each thread takes a strip of the last layer's rows, with windows of its own.
A "row" may also be one matrix of a stack, which makes attention run head by head.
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
from ranvier.schedule.statements import Link, capacities

_COPY = Runs(u8, fills=False)


class Stage(NamedTuple):
    """A layer of `rows` rows, each `work` units, whose kernel has this many address `slots`."""

    kernel: Family
    rows: Dim
    work: Dim
    slots: int
    input_slot: int
    output_slot: int


@dataclass(frozen=True)
class Pipeline(Family):
    """It takes `rows` rows at a time. `starts` has each window's offset, then their total size.

    The slots hold the windows, each link's fill value, and then each stage's words, lowest first.
    """

    stages: tuple[Stage, ...]
    links: tuple[Link, ...]
    rows: Dim
    starts: tuple[Dim, ...]

    @property
    def work(self) -> Dim:
        return self.stages[-1].rows

    @property
    def callees(self) -> tuple[Family, ...]:
        borders = (Runs(link.border, fills=True) for link in self.links if link.border is not None)
        return _COPY, *(stage.kernel for stage in self.stages), *borders

    def emit(self, body: Body) -> None:
        k, (*starts, size) = body.k, self.starts
        windows = [body.pointer(1, u8) + (body.share * size + start) for start in starts]
        arguments = self._copy_arguments(body)
        for i, rows in enumerate(capacities(self.links, self.rows)):
            link = self.links[i]
            left = k.let(link.written - _row(link, link.written) * link.pitch)
            right = left + link.length
            self._fill(body, i, windows[i], left, rows)
            self._fill(body, i, windows[i] + right, link.pitch - right, rows)
        # The rows of the whole tensor that each window holds.
        tops, bottoms = ([k.variable(k.index(0)) for _ in self.links] for _ in range(2))
        with k.loop(body.begin, body.end, self.rows, runs=True) as first:
            wanted = [(first, k.let(dims.minimum(first + self.rows, body.end)))]
            for i, link in reversed([*enumerate(self.links)]):
                begin, end = wanted[0]
                low = begin * link.stride + _row(link, link.read)
                high = low + (end - begin - 1) * link.stride + link.reach
                old = k.symbol(tops[i].value), k.symbol(bottoms[i].value)
                moves = k.holds(end > begin)
                tops[i].value = moves.select(k.index(low), tops[i].value)
                bottoms[i].value = moves.select(k.index(high), bottoms[i].value)
                new = k.symbol(tops[i].value), k.symbol(bottoms[i].value)
                wanted.insert(0, self._slide(body, i, windows[i], old, new))
                origin = windows[i] + -new[0] * link.pitch
                (arguments[i] + self.stages[i].output_slot).store_pointer(origin + link.written)
                (arguments[i + 1] + self.stages[i + 1].input_slot).store_pointer(origin + link.read)
            for stage, words, (begin, end) in zip(self.stages, arguments, wanted, strict=True):
                with k.when(begin < end):
                    part = begin * stage.work, end * stage.work
                    k.call(k.function(stage.kernel.name), words, *part, 0)

    def _copy_arguments(self, body: Body) -> list[Ptr]:
        """Each stage's words, in a copy that this thread may change."""
        k, arguments, slot = body.k, [], 2 + len(self.links)
        for stage in self.stages:
            below = len(stage.kernel.symbols)
            count = below + 1 + stage.slots
            words = k.stack(k.word, count)
            words.store((k.words + slot).load(count))
            arguments.append(words + below)
            slot += count
        return arguments

    def _slide(
        self, body: Body, i: int, window: Ptr, old: tuple[Dim, Dim], new: tuple[Dim, Dim]
    ) -> tuple[Dim, Dim]:
        """Move a window to the new rows, and give those that its layer has yet to compute."""
        k, link, (low, high) = body.k, self.links[i], new
        fresh = k.let(dims.maximum(old[1], low))
        if link.reach > link.stride:
            with k.when(low > old[0]):
                kept = window + (low - old[0]) * link.pitch
                _run(_COPY, kept, window, fresh - low, link.pitch, link.pitch)
        first = _row(link, link.written)
        last = first + self.stages[i].rows
        for begin, end in ((fresh, dims.minimum(first, high)), (dims.maximum(fresh, last), high)):
            self._fill(body, i, window + (begin - low) * link.pitch, link.pitch, end - begin)
        begin, end = (dims.minimum(dims.maximum(row, first), last) - first for row in (fresh, high))
        return k.let(begin), k.let(end)

    def _fill(self, body: Body, i: int, start: Ptr, nbytes: Dim, rows: Dim) -> None:
        link = self.links[i]
        if link.border is not None and nbytes != 0:
            size = link.border.itemsize
            fill = body.pointer(2 + i, u8)
            _run(
                Runs(link.border, fills=True), fill, start, rows, nbytes // size, link.pitch // size
            )


def _row(link: Link, offset: Dim) -> Dim:
    return offset // dims.maximum(link.pitch, 1)


def _run(kernel: Runs, source: Ptr, destination: Ptr, count: Dim, run: Dim, pitch: Dim) -> None:
    k, sizes = source.k, {str(COUNT): count, str(RUN): run, str(PITCH): pitch}
    with k.when(count > 0):
        words = k.stack(k.word, len(sizes) + 3) + len(sizes)
        for position, name in enumerate(kernel.symbols):
            (words + (-1 - position)).store(k.index(sizes[name]))
        (words + 1).store_pointer(source)
        (words + 2).store_pointer(destination)
        k.call(k.function(kernel.name), words, 0, 1, 0)
