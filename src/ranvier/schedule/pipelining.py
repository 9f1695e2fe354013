"""Finds the chains of launches that are worth running as a `Pipeline`."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from ranvier.backends.llvm.families.gemm import GemmKernel
from ranvier.backends.llvm.families.loop import Runs
from ranvier.backends.llvm.families.pipeline import Link, Pipeline, Stage, capacities
from ranvier.backends.llvm.family import generalised
from ranvier.graph import dims
from ranvier.graph.dims import Condition, Dim, typical
from ranvier.graph.types import TensorType, u8
from ranvier.schedule import statements
from ranvier.schedule.arena import ALIGNMENT
from ranvier.schedule.statements import (
    Address,
    Band,
    Block,
    Branch,
    Buffer,
    Launch,
    Reserve,
    Statement,
    Storage,
)

# These suit a second-level cache of half a megabyte or more.
_LEAST_TENSOR_BYTES = 96 << 10
_WINDOW_BYTES = 192 << 10
_MOST_WEIGHT_BYTES = 320 << 10
# With threads a pipeline also saves waiting, and passing rows between caches.
_LEAST_SHARED_BYTES = 8 << 10
_MOST_LAYERS = 5
_LOOKAHEAD = 16
# Each thread has the same memory for its windows in every pipeline, so no other cache holds it.
_DESK_BYTES = 512 << 10
# What it costs to slide the windows, and the share of time lost when they are twice too large.
_BAND_PICOSECONDS = 500_000
_OVERFLOW_COST = 0.03


class _Chain(NamedTuple):
    """The layers found from one position of a block up to `end`, and what lies between them."""

    layers: list[tuple[Launch, Band]]
    links: list[Link]
    fills: list[Address]
    end: int

    @property
    def inner(self) -> set[Buffer | None]:
        return {launch.addresses[band.output_slot - 1].buffer for launch, band in self.layers[:-1]}

    def window_bytes(self, rows: Dim) -> list[Dim]:
        held = capacities(self.links, rows)
        return [link.pitch * count for link, count in zip(self.links, held, strict=True)]


def form_pipelines(block: Block, threads: int) -> None:
    """Replace chains of launches by pipelines, in place."""
    everything = [*statements.walk(block)]
    working = (statement for statement in everything if not isinstance(statement, Reserve))
    uses = Counter(buffer for statement in working for buffer in statements.buffers_of(statement))
    desks = statements.temporary(TensorType(u8, (threads * _DESK_BYTES,)))
    for inner in [block, *(inner for s in everything for inner in statements.blocks_of(s))]:
        formed: list[Statement] = []
        position = 0
        while position < len(inner):
            if chain := _best_chain(inner, position, uses, threads):
                formed += _replacement(chain, inner[position : chain.end], threads, desks)
                position = chain.end
            else:
                formed.append(inner[position])
                position += 1
        inner[:] = formed


def _best_chain(block: Block, position: int, uses: Counter[Buffer], threads: int) -> _Chain | None:
    first = block[position]
    if not isinstance(first, Launch) or not first.band:
        return None
    chains = [_Chain([(first, first.band)], [], [], position + 1)]
    while len(chains) < _MOST_LAYERS and (longer := _extended(chains[-1], block, uses)):
        if not _fits(longer) or _pays(longer, threads) is False:
            break
        chains.append(longer)

    def stored_bytes(chain: _Chain) -> int:
        band = chain.layers[-1][1]
        return typical(band.rows * band.length)

    # The chain's last tensor is stored whole, so it should be a narrow one.
    return min(reversed(chains[1:]), key=stored_bytes, default=None)


def _extended(chain: _Chain, block: Block, uses: Counter[Buffer]) -> _Chain | None:
    """The chain with the next layer, if that is all that reads the last one's output."""
    producer, band = chain.layers[-1]
    written = producer.addresses[band.output_slot - 1]
    border, fill, borders = None, Address(None), 0
    for position in range(chain.end, min(chain.end + _LOOKAHEAD, len(block))):
        launch = block[position]
        if isinstance(launch, Reserve):
            continue
        if not isinstance(launch, Launch):
            return None
        kernel, reader = launch.kernel, launch.band
        if (
            isinstance(kernel, Runs)
            and kernel.fills
            and launch.addresses[1].buffer is written.buffer
        ):
            border, fill, borders = kernel, launch.addresses[0], borders + 1
            continue
        # Attention packs its values between its two products. That can as well come first.
        if band.stacked and written.buffer not in statements.buffers_of(launch):
            continue
        if not reader or not reader.input_slot or reader.stacked != band.stacked:
            return None
        read = launch.addresses[reader.input_slot - 1]
        if not read.buffer or read.buffer is not written.buffer:
            return None
        if band.stacked and reader.rows != band.rows:
            return None
        if read.buffer.storage is Storage.CALLER or uses[read.buffer] != 2 + borders:
            return None
        reading = read.offset, reader.stride, reader.reach
        link = Link(band.pitch, written.offset, band.length, *reading, border)
        layers = [*chain.layers, (launch, reader)]
        return _Chain(layers, [*chain.links, link], [*chain.fills, fill], position + 1)
    return None


def _fits(chain: _Chain) -> bool:
    """Whether the weights and the windows can stay in cache together."""
    # However large one of attention's heads is, all of them are larger.
    if chain.layers[0][1].stacked:
        return True
    buffers = {address.buffer for launch, _ in chain.layers for address in launch.addresses}
    if sum(b.nbytes for b in buffers if b and b.storage is Storage.CONSTANT) > _MOST_WEIGHT_BYTES:
        return False
    least = sum(chain.window_bytes(1))
    if sum(link.reach > 1 for link in chain.links) <= 1:
        return (least > 2 * _WINDOW_BYTES) is not True
    return isinstance(least, int) and least <= _WINDOW_BYTES // 2


def _pays(chain: _Chain, threads: int) -> bool | Condition:
    least = _LEAST_TENSOR_BYTES if threads == 1 else _LEAST_SHARED_BYTES
    margins = [band.rows * band.length - least for _, band in chain.layers[:-1]]
    # Each thread computes again the rows of the first layer that its strip shares with the next.
    shared = capacities(chain.links, 1)[0] - dims.product(link.stride for link in chain.links)
    margins.append(chain.layers[0][1].rows - 6 * (threads - 1) * shared)
    # A tile reaches back to fill itself, which must not take it out of the window.
    margins += (band.work - _tile_rows(launch, band) for launch, band in chain.layers)
    tightest: Dim = 0
    for margin in margins:
        if (margin < 0) is True:
            return False
        tightest = dims.minimum(tightest, margin)
    return tightest >= 0


def _replacement(chain: _Chain, plain: Block, threads: int, desks: Address) -> Block:
    """The pipeline. Where sizes decide whether it pays, `plain` stays as the alternative."""
    stages = []
    for launch, band in chain.layers:
        if isinstance(launch.kernel, GemmKernel) and not band.stacked:
            ragged = band.work % launch.kernel.op.rows != 0
            launch.kernel = replace(launch.kernel, split="rows", ragged=ragged)
        slots = len(launch.addresses), band.input_slot, band.output_slot
        stages.append(Stage(launch.kernel, band.rows, band.work, *slots))
    rows = _rows(chain, threads)
    starts: list[Dim] = [0]
    for nbytes in chain.window_bytes(rows):
        starts.append(starts[-1] + dims.ceil_divide(nbytes, ALIGNMENT) * ALIGNMENT)
    has_desk = threads > 1 and (starts[-1] <= _DESK_BYTES) is True
    starts[-1] = _DESK_BYTES if has_desk else starts[-1]
    size = TensorType(u8, (threads * starts[-1],))
    windows = desks if has_desk else statements.temporary(size)
    piped: Block = [s for s in plain if chain.inner.isdisjoint(statements.buffers_of(s))]
    assert windows.buffer is not None
    piped.append(Reserve(windows.buffer, size))
    pipeline = Pipeline(tuple(stages), tuple(chain.links), rows, tuple(starts))
    piped.append(_launch(chain, pipeline, windows))
    pays = _pays(chain, threads)
    return [Branch(pays, piped, plain)] if isinstance(pays, Condition) else piped


def _rows(chain: _Chain, threads: int) -> Dim:
    """How many of the last layer's rows to take at a time."""
    strip = dims.ceil_divide(chain.layers[-1][1].rows, threads)
    one, two = sum(chain.window_bytes(1)), sum(chain.window_bytes(2))
    room = dims.maximum(dims.minimum((_WINDOW_BYTES - one) // (two - one) + 1, strip), 1)
    if not isinstance(room, int) or not isinstance(strip, int) or not isinstance(one, int):
        return room

    def cost(rows: int) -> float:
        bands, rest = divmod(strip, rows)
        overflow = max(typical(sum(chain.window_bytes(rows))) / _WINDOW_BYTES - 1, 0)
        picoseconds = bands * _band_cost(chain, rows) + _band_cost(chain, rest)
        return picoseconds * (1 + _OVERFLOW_COST * overflow)

    return min(range(min(2 * room + 1, strip), 0, -1), key=cost)


def _band_cost(chain: _Chain, rows: int) -> float:
    """The time for one band, in which a tile that is partly filled costs as much as a full one."""
    total = _BAND_PICOSECONDS if rows else 0.0
    for launch, band in reversed(chain.layers):
        work, granule = typical(band.work), _tile_rows(launch, band)
        done = -(-rows * work // granule) * granule
        total += typical(launch.picoseconds) * done / (work * typical(band.rows))
        rows *= band.stride
    return total


def _tile_rows(launch: Launch, band: Band) -> int:
    """The units of a row's work that the kernel does at once."""
    kernel = launch.kernel
    return kernel.op.rows if isinstance(kernel, GemmKernel) and not band.stacked else 1


def _launch(chain: _Chain, pipeline: Pipeline, windows: Address) -> Launch:
    launches, inner, words = [launch for launch, _ in chain.layers], chain.inner, []
    for launch in launches:
        words += [Address(None, launch.sizes[name]) for name in reversed(launch.kernel.symbols)]
        # The place of the fault flag, which no stage raises.
        words.append(Address(None))
        words += (Address(None) if a.buffer in inner else a for a in launch.addresses)
    kernel, sizes = generalised(pipeline)
    spared = sum(band.rows * band.length for _, band in chain.layers[:-1])
    return Launch(
        kernel,
        [windows, *chain.fills, *words],
        tuple(dict.fromkeys(origin for launch in launches for origin in launch.origins)),
        launches[-1].size,
        sizes,
        picoseconds=sum(launch.picoseconds for launch in launches),
        multiply_accumulates=sum(launch.multiply_accumulates for launch in launches),
        bytes_moved=sum(launch.bytes_moved for launch in launches) - 2 * spared,
    )
