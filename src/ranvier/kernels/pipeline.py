"""Runs a chain of layers a few rows at a time, so that the tensors between them stay in cache.

Each tensor in between shrinks to a window of rows that slides down the image. The layers' kernels
know nothing of this: they get a range of rows, and addresses moved so that those rows fall inside
the window. Each thread takes a strip of the last layer's rows, with windows of its own.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ranvier.codegen.values import Ptr
from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.graph.types import u8
from ranvier.kernels import schedule
from ranvier.kernels.arena import ALIGNMENT
from ranvier.kernels.families.gemm import GemmKernel
from ranvier.kernels.families.loop import COUNT, PITCH, RUN, Runs
from ranvier.kernels.family import Call, Family
from ranvier.kernels.schedule import Address, Band, Block, Buffer, Launch, Statement, Storage

# These suit a second-level cache of half a megabyte or more.
_LEAST_TENSOR_BYTES = 96 << 10
_WINDOW_BYTES = 192 << 10
# With threads a pipeline also saves waiting, and passing rows between caches.
_LEAST_SHARED_BYTES = 8 << 10
_MOST_WEIGHT_BYTES = 320 << 10
_MOST_LAYERS = 5
_COPY = Runs(u8, fills=False)


class Link(NamedTuple):
    """The tensor between two layers, in rows of `pitch` bytes.

    The first layer writes from byte `written` on and the second reads from byte `read` on.
    `border` fills what the first does not write.
    """

    pitch: int
    written: int
    read: int
    stride: int
    reach: int
    border: Runs | None

    def rows_for(self, rows: int) -> int:
        return (rows - 1) * self.stride + self.reach


class Stage(NamedTuple):
    kernel: Family
    band: Band
    slots: int


@dataclass(frozen=True)
class Pipeline(Family):
    """The slots hold the windows, each link's fill value, and then each stage's own slots."""

    stages: tuple[Stage, ...]
    links: tuple[Link, ...]
    rows: int

    @property
    def work(self) -> Dim:
        return self.stages[-1].band.rows

    @property
    def callees(self) -> tuple[Family, ...]:
        return (
            _COPY,
            *(stage.kernel for stage in self.stages),
            *(link.border for link in self.links if link.border),
        )

    @property
    def symbols(self) -> tuple[str, ...]:
        return ()

    @property
    def capacities(self) -> list[int]:
        """The rows in each link's window."""
        rows = [self.rows]
        for link in reversed(self.links):
            rows.append(link.rows_for(rows[-1]))
        return rows[:0:-1]

    @property
    def starts(self) -> list[int]:
        """Where each window begins, and at the end the bytes that they take together."""
        starts = [0]
        for link, rows in zip(self.links, self.capacities, strict=True):
            starts.append(starts[-1] + -(-rows * link.pitch // ALIGNMENT) * ALIGNMENT)
        return starts

    def emit(self, call: Call) -> None:
        k, starts = call.k, self.starts
        windows = [call.pointer(1, u8) + (call.share * starts[-1] + start) for start in starts[:-1]]
        arguments, slot = [], 2 + len(self.links)
        for stage in self.stages:
            arguments.append(k.stack(k.word, stage.slots + 1))
            (arguments[-1] + 1).store((k.words + slot).load(stage.slots))
            slot += stage.slots
        for i, (link, rows) in enumerate(zip(self.links, self.capacities, strict=True)):
            left, length = link.written % link.pitch, self.stages[i].band.length
            self._fill(call, i, windows[i], left, rows)
            self._fill(call, i, windows[i] + (left + length), link.pitch - left - length, rows)
        # The rows of the whole tensor that each window holds.
        tops, bottoms = ([k.variable(k.index(0)) for _ in self.links] for _ in range(2))
        with k.loop(call.begin, call.end, self.rows, runs=True) as first:
            wanted = [(first, k.let(dims.minimum(first + self.rows, call.end)))]
            for i, link in reversed([*enumerate(self.links)]):
                begin, end = wanted[0]
                top, bottom = k.symbol(tops[i].value), k.symbol(bottoms[i].value)
                needs = k.holds(end > begin)
                low = begin * link.stride + link.read // link.pitch
                low = k.symbol(needs.select(k.index(low), k.index(top)))
                high = k.symbol(
                    needs.select(
                        k.index(low + (end - begin - 1) * link.stride + link.reach), k.index(bottom)
                    )
                )
                wanted.insert(0, self._slide(call, i, windows[i], (top, bottom), (low, high)))
                tops[i].value, bottoms[i].value = k.index(low), k.index(high)
                origin = windows[i] + -low * link.pitch
                (arguments[i] + self.stages[i].band.output_slot).store_pointer(
                    origin + link.written
                )
                (arguments[i + 1] + self.stages[i + 1].band.input_slot).store_pointer(
                    origin + link.read
                )
            for stage, words, (begin, end) in zip(self.stages, arguments, wanted, strict=True):
                with k.when(begin < end):
                    k.call(
                        k.function(stage.kernel.name),
                        words,
                        begin * stage.band.work,
                        end * stage.band.work,
                        0,
                    )

    def _slide(
        self, call: Call, i: int, window: Ptr, old: tuple[Dim, Dim], new: tuple[Dim, Dim]
    ) -> tuple[Dim, Dim]:
        """Move a window to the new rows, and give those that its layer has yet to compute."""
        k, link, (low, high) = call.k, self.links[i], new
        fresh = k.let(dims.maximum(old[1], low))
        if link.reach > link.stride:
            with k.when(low > old[0]):
                _run(
                    _COPY,
                    window + (low - old[0]) * link.pitch,
                    window,
                    fresh - low,
                    link.pitch,
                    link.pitch,
                )
        first = link.written // link.pitch
        last = first + self.stages[i].band.rows
        for begin, end in ((fresh, dims.minimum(first, high)), (dims.maximum(fresh, last), high)):
            self._fill(call, i, window + (begin - low) * link.pitch, link.pitch, end - begin)
        begin, end = (
            k.let(dims.minimum(dims.maximum(row, first), last) - first) for row in (fresh, high)
        )
        return begin, end

    def _fill(self, call: Call, i: int, start: Ptr, nbytes: int, rows: Dim) -> None:
        border = self.links[i].border
        if border and nbytes:
            size = border.dtype.itemsize
            _run(
                border,
                call.pointer(2 + i, u8),
                start,
                rows,
                nbytes // size,
                self.links[i].pitch // size,
            )


def _run(kernel: Runs, source: Ptr, destination: Ptr, count: Dim, run: int, pitch: int) -> None:
    k, sizes = source.k, {str(COUNT): count, str(RUN): run, str(PITCH): pitch}
    with k.when(count > 0):
        words = k.stack(k.word, len(sizes) + 3) + len(sizes)
        for position, name in enumerate(kernel.symbols):
            (words + (-1 - position)).store(k.index(sizes[name]))
        (words + 1).store_pointer(source)
        (words + 2).store_pointer(destination)
        k.call(k.function(kernel.name), words, 0, 1, 0)


class _Chain(NamedTuple):
    launches: list[Launch]
    links: list[Link]
    fills: list[Address]


def form_pipelines(block: Block, threads: int) -> None:
    """Replace chains of launches by pipelines, in place."""
    uses = Counter(
        buffer for statement in schedule.walk(block) for buffer in schedule.buffers_of(statement)
    )
    blocks = [
        block,
        *(inner for statement in schedule.walk(block) for inner in schedule.blocks_of(statement)),
    ]
    for statements in blocks:
        formed: list[Statement] = []
        position = 0
        while position < len(statements):
            chain, end = _grow(statements, position, uses, threads)
            formed.append(_launch(chain, threads) if chain.links else statements[position])
            position = end
        statements[:] = formed


def _grow(block: Block, position: int, uses: Counter[Buffer], threads: int) -> tuple[_Chain, int]:
    """The longest worthwhile chain that starts here, and where it ends."""
    first, end = block[position], position + 1
    chain = _Chain([first] if isinstance(first, Launch) and first.band else [], [], [])
    candidates = [(chain, end)]
    while 0 < len(chain.launches) < _MOST_LAYERS:
        producer = chain.launches[-1]
        borders: list[Launch] = []
        assert producer.band is not None
        written = producer.addresses[producer.band.output_slot - 1]
        while end + len(borders) < len(block) and _fills(
            launch := block[end + len(borders)], written.buffer
        ):
            assert isinstance(launch, Launch)
            borders.append(launch)
        consumer = block[min(end + len(borders), len(block) - 1)]
        if not isinstance(consumer, Launch) or consumer is producer or not written.buffer:
            break
        link = (
            _link(producer, borders, consumer) if uses[written.buffer] == 2 + len(borders) else None
        )
        if link is None:
            break
        fill = borders[0].addresses[0] if borders else Address(None)
        longer = _Chain([*chain.launches, consumer], [*chain.links, link], [*chain.fills, fill])
        if not _pays(longer, written.buffer, threads):
            break
        chain, end = longer, end + len(borders) + 1
        candidates.append((chain, end))
    # The chain's last tensor is stored whole, so it should be a narrow one.
    return min(reversed(candidates[1:]), key=lambda c: _output_bytes(c[0]), default=candidates[0])


def _output_bytes(chain: _Chain) -> int:
    band = chain.launches[-1].band
    return band.rows * band.length if band else 0


def _fills(statement: Statement, buffer: Buffer | None) -> bool:
    if not isinstance(statement, Launch) or not isinstance(statement.kernel, Runs):
        return False
    return statement.kernel.fills and statement.addresses[1].buffer is buffer


def _link(producer: Launch, borders: Sequence[Launch], consumer: Launch) -> Link | None:
    if producer.band is None or consumer.band is None:
        return None
    written, read = (
        producer.addresses[producer.band.output_slot - 1],
        consumer.addresses[consumer.band.input_slot - 1],
    )
    pitch, step = producer.band.output_step, consumer.band.input_step
    if (
        written.buffer is None
        or written.buffer is not read.buffer
        or written.buffer.storage is not Storage.ARENA
    ):
        return None
    if (
        not isinstance(written.offset, int)
        or not isinstance(read.offset, int)
        or not pitch
        or not step
        or step % pitch
    ):
        return None
    reach = -(-(read.offset % pitch + consumer.band.reach) // pitch)
    border = borders[0].kernel if borders else None
    assert border is None or isinstance(border, Runs)
    return Link(pitch, written.offset, read.offset, step // pitch, reach, border)


def _pays(chain: _Chain, between: Buffer, threads: int) -> bool:
    buffers = {address.buffer for launch in chain.launches for address in launch.addresses}
    weights = sum(b.nbytes for b in buffers if b and b.storage is Storage.CONSTANT)
    pipeline = _pipeline(chain, 1)
    # Each thread computes again the rows of the first layer that its strip shares with the next.
    shared = pipeline.capacities[0] - dims.product(link.stride for link in chain.links)
    is_tall = (threads - 1) * shared <= pipeline.stages[0].band.rows // 6
    sliding = sum(link.reach > 1 for link in chain.links)
    is_large = between.nbytes >= (_LEAST_TENSOR_BYTES if threads == 1 else _LEAST_SHARED_BYTES)
    return (
        is_large
        and is_tall is True
        and weights <= _MOST_WEIGHT_BYTES
        and pipeline.starts[-1] <= _WINDOW_BYTES * (2 if sliding <= 1 else 0.5)
    )


def _pipeline(chain: _Chain, rows: int) -> Pipeline:
    stages = []
    for launch in chain.launches:
        kernel = launch.kernel
        assert launch.band is not None
        if isinstance(kernel, GemmKernel):
            kernel = replace(kernel, split="rows", ragged=launch.band.work % kernel.op.rows != 0)
        stages.append(Stage(kernel, launch.band, len(launch.addresses)))
    return Pipeline(tuple(stages), tuple(chain.links), rows)


def _launch(chain: _Chain, threads: int) -> Launch:
    pipeline = _pipeline(chain, 1)
    strip = -(-pipeline.stages[-1].band.rows // threads)
    while (
        pipeline.rows < strip
        and replace(pipeline, rows=pipeline.rows + 1).starts[-1] <= _WINDOW_BYTES
    ):
        pipeline = replace(pipeline, rows=pipeline.rows + 1)
    # Bands of equal height waste the least on partial tiles.
    pipeline = replace(pipeline, rows=-(-strip // -(-strip // pipeline.rows)))
    inner = {
        launch.addresses[launch.band.output_slot - 1].buffer
        for launch in chain.launches[:-1]
        if launch.band
    }
    addresses = [
        Address(None) if a.buffer in inner else a
        for launch in chain.launches
        for a in launch.addresses
    ]
    launches = chain.launches
    return Launch(
        pipeline,
        [
            Address(Buffer(Storage.ARENA, pipeline.starts[-1], per_thread=True)),
            *chain.fills,
            *addresses,
        ],
        tuple(dict.fromkeys(origin for launch in launches for origin in launch.origins)),
        launches[-1].size,
        nanoseconds=sum(launch.nanoseconds for launch in launches),
        multiply_accumulates=sum(launch.multiply_accumulates for launch in launches),
        bytes_moved=sum(launch.bytes_moved for launch in launches)
        - 2 * sum(b.nbytes for b in inner if b),
    )
