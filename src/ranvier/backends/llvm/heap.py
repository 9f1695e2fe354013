"""Working memory, which a run borrows from the process and returns.

Blocks are powers of two, since untouched pages cost nothing. One that is returned waits in a list
for the next run of any step on any thread, so a steady state neither maps nor faults pages, and
threads that take turns share one set. A buffer of a few pages stays with its workspace.

A block that has waited for some runs goes back to the system, and a huge one at once. If its size
is then wanted again, that was too soon, and blocks of that size wait for twice the gap.

A buffer is a row of two words: its address and its capacity, both zero if it has no block.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ranvier.backends.llvm.body import Body
from ranvier.backends.llvm.codegen.kernel import Kernel
from ranvier.backends.llvm.codegen.values import Ptr, Vec
from ranvier.backends.llvm.entry import ENTRY
from ranvier.backends.llvm.family import Family
from ranvier.backends.llvm.system import Clock, ask, offers
from ranvier.graph.types import i32
from ranvier.native.frame import (
    BLOCK_WORDS,
    HEAP_WORDS,
    MOST_KEPT_BYTES,
    SLACK,
    HeapWord,
    Slot,
    Status,
)
from ranvier.native.systems.conventions import Service

_SMALLEST_BLOCK = 4096
_LEAST_FOR_HUGE_PAGES = 4 << 20
_HUGE_BLOCK = 128 << 20
_USUAL_PATIENCE_RUNS = 16
_LONGEST_WAIT_NANOSECONDS = 10_000_000_000
_MOST_BLOCKS = (HEAP_WORDS - HeapWord.BLOCKS) // BLOCK_WORDS
# The words of a block in the list. The last two say when it was returned.
_ADDRESS, _SIZE, _RUN, _TIME = range(BLOCK_WORDS)


@dataclass(frozen=True)
class Release(Family):
    """`release(heap, row)` returns the row's block, if it has one."""

    def emit(self, body: Body) -> None:
        k, heap = body.k, body.k.words
        row = k.pointer(k.integers[0]).of(k.word)
        address, size = row.load(), (row + 1).load() + SLACK
        with k.when(address.compare("==", 0)):
            k.leave(0)
        row.store(k.constant(0, k.word, 2))
        now = Clock(heap + Service.CLOCK).nanoseconds()
        with _locked(k):
            count = (heap + HeapWord.COUNT).load()
            with k.when(count < _MOST_BLOCKS):
                words = address, size, (heap + HeapWord.RUNS).load(), now
                for position, word in enumerate(words):
                    (_block(count) + position).store(word)
                (heap + HeapWord.COUNT).store(count + 1)
        with k.when(count >= _MOST_BLOCKS):
            ask(heap, Service.UNMAP, address=address, size=size)


@dataclass(frozen=True)
class Settle(Family):
    """`settle(heap, everything)` counts a run, and unmaps the blocks that have waited too long."""

    def emit(self, body: Body) -> None:
        k, heap = body.k, body.k.words
        # Two threads may count as one, which does no harm.
        runs = (heap + HeapWord.RUNS).load() + 1
        (heap + HeapWord.RUNS).store(runs)
        with k.when((heap + HeapWord.COUNT).load().compare("==", 0)):
            k.leave(0)
        now, everything = Clock(heap + Service.CLOCK).nanoseconds(), k.integers[0].compare("!=", 0)
        with k.forever() as leave_if:
            with _locked(k):
                chosen = k.variable(k.index(-1))
                with k.loop(0, k.symbol((heap + HeapWord.COUNT).load())) as number:
                    block = _block(k.index(number))
                    size, returned = (block + _SIZE).load(), (block + _RUN).load()
                    is_old = everything | (now - (block + _TIME).load() > _LONGEST_WAIT_NANOSECONDS)
                    patience, missed = (
                        _by_size(w, size) for w in (HeapWord.PATIENCE, HeapWord.MISSED)
                    )
                    usual = (size < _HUGE_BLOCK).select(k.index(_USUAL_PATIENCE_RUNS), 0)
                    with k.when(is_old | (runs - returned > patience.load().maximum(usual))):
                        chosen.value = k.index(number)
                        patience.store(is_old.select(0, patience.load()))
                        missed.store(is_old.select(0, returned + 1))
                address, size = _take(chosen.value)
            leave_if(address.compare("==", 0))
            ask(heap, Service.UNMAP, address=address, size=size)


@dataclass(frozen=True)
class Grow(Family):
    """`grow(heap, row, bytes)` gives the row a block with more than that room, or returns 1."""

    def emit(self, body: Body) -> None:
        k, heap = body.k, body.k.words
        row, least = k.pointer(k.integers[0]).of(k.word), k.integers[1] + (SLACK + 1)
        least = least.maximum(_SMALLEST_BLOCK)
        usual = least.like(1) << _bits_for(least)

        def settle_for(address: Vec, size: Vec) -> None:
            with k.when(address > 0):
                row.store(address)
                (row + 1).store(size - SLACK)
                k.leave(0)

        k.call(k.function(RELEASE.name), heap, row)
        with _locked(k):
            # The block that was returned last is the likeliest to be in cache.
            chosen = k.variable(k.index(-1))
            with k.loop(0, k.symbol((heap + HeapWord.COUNT).load())) as number:
                size = (_block(k.index(number)) + _SIZE).load()
                suits = (size >= least) & (size <= usual)
                chosen.value = suits.select(k.index(number), chosen.value)
            found = _take(chosen.value)
            with k.when(chosen.value < 0):
                _learn_patience(usual)
        settle_for(*found)
        settle_for(_mapped(usual), usual)
        k.call(k.function(SETTLE.name), heap, 1)
        settle_for(_mapped(least), least)
        k.leave(1)


@dataclass(frozen=True)
class Run(Family):
    """`run(frame)` is the step's entry, with its working memory borrowed and then returned."""

    @property
    def callees(self) -> tuple[Family, ...]:
        return GROW, RELEASE, SETTLE

    def emit(self, body: Body) -> None:
        k, frame = body.k, body.k.words
        heap, arena = (frame + Slot.HEAP).load(), frame + Slot.ARENA
        nbytes = (frame + Slot.BORROWED_ARENA_BYTES).load()
        with k.when(nbytes > 0), k.when(k.call(k.function(GROW.name), heap, arena, nbytes) > 0):
            (frame + Slot.WANTED_BYTES).store(nbytes)
            k.leave(Status.OUT_OF_MEMORY)
        status = k.call(k.function(ENTRY), frame)
        with k.when(nbytes > 0):
            k.call(k.function(RELEASE.name), heap, arena)
        table = (frame + Slot.TABLE).load_pointer(k.word)
        with k.loop(0, k.symbol((frame + Slot.TEMPORARIES).load())) as number:
            row = table + 2 * number
            with k.when((row + 1).load() > MOST_KEPT_BYTES):
                k.call(k.function(RELEASE.name), heap, row)
        k.call(k.function(SETTLE.name), heap, 0)
        k.leave(status)


RELEASE, SETTLE, GROW, RUN = Release(), Settle(), Grow(), Run()


@contextmanager
def _locked(k: Kernel) -> Iterator[None]:
    lock = (k.words + HeapWord.LOCK).of(i32)
    with k.forever() as leave_if:
        leave_if(lock.replace(0, 1))
        ask(k.words, Service.YIELD)
    yield
    lock.exchange(0)


def _block(number: Vec) -> Ptr:
    return number.k.words + (HeapWord.BLOCKS + number.k.symbol(number) * BLOCK_WORDS)


def _take(number: Vec) -> tuple[Vec, Vec]:
    """Remove a block from the list, and give its address and size: zeros for the number -1."""
    k = number.k
    taken, count = k.variable(k.constant(0, k.word, 2)), k.words + HeapWord.COUNT
    with k.when(number >= 0):
        taken.value = _block(number).load(2)
        count.store(count.load() - 1)
        with k.loop(k.symbol(number), k.symbol(count.load())) as later:
            block = _block(k.index(later))
            block.store((block + BLOCK_WORDS).load(BLOCK_WORDS))
    return taken.value.part(_ADDRESS), taken.value.part(_SIZE)


def _learn_patience(size: Vec) -> None:
    k = size.k
    patience, missed = _by_size(HeapWord.PATIENCE, size), _by_size(HeapWord.MISSED, size)
    with k.when(missed.load() > 0):
        gap = (k.words + HeapWord.RUNS).load() - missed.load() + 1
        patience.store(patience.load().maximum(2 * gap).maximum(_USUAL_PATIENCE_RUNS))
        missed.store(0)


def _mapped(size: Vec) -> Vec:
    k = size.k
    address = ask(k.words, Service.MAP, size=size)
    if offers(k, Service.PREFER_HUGE_PAGES):
        with k.when((address > 0) & (size >= _LEAST_FOR_HUGE_PAGES)):
            ask(k.words, Service.PREFER_HUGE_PAGES, address=address, size=size)
    return address


def _by_size(table: HeapWord, size: Vec) -> Ptr:
    return size.k.words + (table + size.k.symbol(_bits_for(size)))


def _bits_for(size: Vec) -> Vec:
    """The exponent of the least power of two that is no smaller."""
    return size.bits - (size - 1).generic("ctlz", size.k.holds(False))
