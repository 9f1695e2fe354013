"""Finds the chains of tasks that are worth running as a `Pipeline`."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from ranvier.graph import dims
from ranvier.graph.dims import Condition, Dim, typical
from ranvier.graph.types import TensorType, u8
from ranvier.schedule import statements
from ranvier.schedule.arena import ALIGNMENT
from ranvier.schedule.statements import (
    Address,
    Block,
    Branch,
    Buffer,
    Chain,
    Layer,
    Link,
    Move,
    Pipeline,
    Reserve,
    Statement,
    Storage,
    Task,
    capacities,
)

# With threads a pipeline also saves waiting, and passing rows between caches.
_LEAST_SHARED_BYTES = 8 << 10
_MOST_LAYERS = 5
_LOOKAHEAD = 16
# What it costs to slide the windows, and the share of time lost when they are twice too large.
_BAND_PICOSECONDS = 500_000
_OVERFLOW_COST = 0.03


class Cores(NamedTuple):
    """The threads that share a pipeline, and how each spends its second-level cache."""

    threads: int
    cache_bytes: int

    @property
    def window_bytes(self) -> int:
        return self.cache_bytes * 3 // 8

    @property
    def most_weight_bytes(self) -> int:
        return self.cache_bytes - self.window_bytes

    @property
    def least_tensor_bytes(self) -> int:
        return self.window_bytes // 2 if self.threads == 1 else _LEAST_SHARED_BYTES


def form_pipelines(block: Block, cores: Cores) -> None:
    """Replace chains of tasks by pipelines, in place."""
    everything = [*statements.walk(block)]
    working = (statement for statement in everything if not isinstance(statement, Reserve))
    uses = Counter(buffer for statement in working for buffer in statements.buffers_of(statement))
    # Each thread has the same memory for its windows in every pipeline, so no other cache holds it.
    desks = statements.temporary(TensorType(u8, (cores.threads * cores.cache_bytes,)))
    for inner in [block, *(inner for s in everything for inner in statements.blocks_of(s))]:
        formed: list[Statement] = []
        position = 0
        while position < len(inner):
            if chain := _best_chain(inner, position, uses, cores):
                end = inner.index(chain.layers[-1].task, position) + 1
                formed += _replacement(chain, inner[position:end], cores, desks)
                position = end
            else:
                formed.append(inner[position])
                position += 1
        inner[:] = formed


def _best_chain(block: Block, position: int, uses: Counter[Buffer], cores: Cores) -> Chain | None:
    first = block[position]
    if not isinstance(first, Task) or not first.band:
        return None
    chains = [Chain([Layer(first, first.band)], [], [])]
    while len(chains) < _MOST_LAYERS:
        position = block.index(chains[-1].layers[-1].task, position)
        longer = _extended(chains[-1], block[position + 1 : position + 1 + _LOOKAHEAD], uses)
        if not longer or not _fits(longer, cores) or _pays(longer, cores) is False:
            break
        chains.append(longer)

    def stored_bytes(chain: Chain) -> int:
        band = chain.layers[-1].band
        return typical(band.rows * band.length)

    # The chain's last tensor is stored whole, so it should be a narrow one.
    return min(reversed(chains[1:]), key=stored_bytes, default=None)


def _extended(chain: Chain, following: Block, uses: Counter[Buffer]) -> Chain | None:
    """The chain with the next layer, if that is all that reads the last one's output."""
    band = chain.layers[-1].band
    between, written = band.result
    border, fill, borders = None, Address(None), 0
    for work in following:
        if isinstance(work, Reserve):
            continue
        if not isinstance(work, Task | Move) or work.overwrites:
            return None
        if isinstance(work, Move) and work.fills and work.destination.buffer is between:
            border, fill, borders = work.dtype, work.source, borders + 1
            continue
        # Attention packs its values between its two products. That can as well come first.
        if band.stacked and between not in statements.buffers_of(work):
            continue
        if isinstance(work, Move) or not (reader := work.band) or reader.stacked != band.stacked:
            return None
        if not between or not reader.source or reader.source.buffer is not between:
            return None
        if band.stacked and reader.rows != band.rows:
            return None
        if between.storage is Storage.CALLER or uses[between] != 2 + borders:
            return None
        reading = reader.source.offset, reader.stride, reader.reach
        link = Link(band.pitch, written, band.length, *reading, border)
        layers = [*chain.layers, Layer(work, reader)]
        return Chain(layers, [*chain.links, link], [*chain.fills, fill])
    return None


def _window_bytes(chain: Chain, rows: Dim) -> list[Dim]:
    held = capacities(chain.links, rows)
    return [link.pitch * count for link, count in zip(chain.links, held, strict=True)]


def _fits(chain: Chain, cores: Cores) -> bool:
    """Whether the weights and the windows can stay in cache together."""
    # However large one of attention's heads is, all of them are larger.
    if chain.layers[0].band.stacked:
        return True
    buffers = {address.buffer for task, _ in chain.layers for address in task.addresses}
    weight_bytes = sum(b.nbytes for b in buffers if b and b.storage is Storage.CONSTANT)
    if weight_bytes > cores.most_weight_bytes:
        return False
    least = sum(_window_bytes(chain, 1))
    if sum(link.reach > 1 for link in chain.links) <= 1:
        return (least > 2 * cores.window_bytes) is not True
    return isinstance(least, int) and least <= cores.window_bytes // 2


def _pays(chain: Chain, cores: Cores) -> bool | Condition:
    least = cores.least_tensor_bytes
    margins = [band.rows * band.length - least for _, band in chain.layers[:-1]]
    # Each thread computes again the rows of the first layer that its strip shares with the next.
    shared = capacities(chain.links, 1)[0] - dims.product(link.stride for link in chain.links)
    margins.append(chain.layers[0].band.rows - 6 * (cores.threads - 1) * shared)
    # A tile reaches back to fill itself, which must not take it out of the window.
    margins += (band.work - band.tile for _, band in chain.layers)
    tightest: Dim = 0
    for margin in margins:
        if (margin < 0) is True:
            return False
        tightest = dims.minimum(tightest, margin)
    return tightest >= 0


def _replacement(chain: Chain, plain: Block, cores: Cores, desks: Address) -> Block:
    """The pipeline. Where sizes decide whether it pays, `plain` stays as the alternative."""
    rows, (threads, desk_bytes) = _rows(chain, cores), cores
    starts: list[Dim] = [0]
    for nbytes in _window_bytes(chain, rows):
        starts.append(starts[-1] + dims.ceil_divide(nbytes, ALIGNMENT) * ALIGNMENT)
    has_desk = threads > 1 and (starts[-1] <= desk_bytes) is True
    starts[-1] = desk_bytes if has_desk else starts[-1]
    size = TensorType(u8, (threads * starts[-1],))
    windows = desks if has_desk else statements.temporary(size)
    piped: Block = [s for s in plain if chain.inner.isdisjoint(statements.buffers_of(s))]
    assert windows.buffer is not None
    piped.append(Reserve(windows.buffer, size))
    piped.append(Pipeline(chain, rows, windows, tuple(starts)))
    pays = _pays(chain, cores)
    return [Branch(pays, piped, plain)] if isinstance(pays, Condition) else piped


def _rows(chain: Chain, cores: Cores) -> Dim:
    """How many of the last layer's rows to take at a time."""
    strip = dims.ceil_divide(chain.layers[-1].band.rows, cores.threads)
    one, two = sum(_window_bytes(chain, 1)), sum(_window_bytes(chain, 2))
    room = dims.maximum(dims.minimum((cores.window_bytes - one) // (two - one) + 1, strip), 1)
    if not isinstance(room, int) or not isinstance(strip, int) or not isinstance(one, int):
        return room

    def cost(rows: int) -> float:
        bands, rest = divmod(strip, rows)
        overflow = max(typical(sum(_window_bytes(chain, rows))) / cores.window_bytes - 1, 0)
        picoseconds = bands * _band_cost(chain, rows) + _band_cost(chain, rest)
        return picoseconds * (1 + _OVERFLOW_COST * overflow)

    return min(range(min(2 * room + 1, strip), 0, -1), key=cost)


def _band_cost(chain: Chain, rows: int) -> float:
    """The time for one band, in which a tile that is partly filled costs as much as a full one."""
    total = _BAND_PICOSECONDS if rows else 0.0
    for task, band in reversed(chain.layers):
        work, granule = typical(band.work), band.tile
        done = -(-rows * work // granule) * granule
        total += typical(task.picoseconds) * done / (work * typical(band.rows))
        rows *= band.stride
    return total
