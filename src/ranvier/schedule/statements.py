"""A step as a schedule: buffers, and statements that do tasks and steer between them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple, TypeAlias

from ranvier.graph.deferred import Deferred
from ranvier.graph.dims import Condition, Dim, Expr, Shape
from ranvier.graph.errors import Error
from ranvier.graph.facts import Requirement
from ranvier.graph.origin import Origin
from ranvier.graph.types import Array, DType, TensorType


class Storage(Enum):
    # An input or output whose address the caller gives.
    CALLER = "caller"
    CONSTANT = "constant"
    # A large constant that the layout has left to a store, which gives its address.
    WEIGHT = "weight"
    ARENA = "arena"
    # Its size is symbolic, so it is allocated as the step runs.
    GROWING = "growing"


@dataclass(eq=False)
class Buffer:
    storage: Storage
    nbytes: int = 0
    # An offset among the constants or in the arena; for the other kinds, a number.
    place: int = 0
    data: Array | Deferred | None = None
    # What a temporary holds, for listings.
    type: TensorType | None = None


class Address(NamedTuple):
    """Without a buffer, the offset is passed as a plain number."""

    buffer: Buffer | None
    offset: Dim = 0

    def plus(self, nbytes: Dim) -> Address:
        return Address(self.buffer, self.offset + nbytes)


def temporary(type: TensorType) -> Address:
    nbytes = type.nbytes
    if isinstance(nbytes, Expr):
        return Address(Buffer(Storage.GROWING, type=type))
    return Address(Buffer(Storage.ARENA, nbytes, type=type))


class Band(NamedTuple):
    """How a task walks its tensors, so that a pipeline can run it a few rows at a time.

    Each of `rows` rows is `work` units, done `tile` at a time. It reads `reach` rows of `source`,
    `stride` further for each, and writes `length` bytes of `result`, `pitch` further for each.
    """

    rows: Dim
    work: Dim
    tile: int
    # None if the task can only start a pipeline.
    source: Address | None
    stride: int
    reach: int
    result: Address
    pitch: Dim
    length: Dim
    # Whether the rows are whole matrices of a stack, such as attention's heads.
    stacked: bool = False


@dataclass(eq=False, kw_only=True)
class Task:
    """Work on these addresses, unless `size` is zero. A back end's subclass adds its kernel."""

    addresses: list[Address]
    origins: tuple[Origin, ...]
    size: Dim
    # A rough time, in a unit that needs no division.
    picoseconds: Dim = 0
    multiply_accumulates: Dim = 0
    bytes_moved: Dim = 0
    # What it means if the task meets an index out of range.
    fault: Error | None = None
    band: Band | None = None
    # Whether it may write over what an earlier task reads, and so must stay after it.
    overwrites: bool = False


class Move(NamedTuple):
    """Copy `runs` runs of `run` elements that lie `pitch` apart, or fill them with a scalar."""

    dtype: DType
    source: Address
    destination: Address
    run: Dim
    origin: Origin
    runs: Dim = 1
    pitch: Dim = 0
    fills: bool = False
    # As for a task. If the two addresses turn out to be the same, there is nothing to do.
    overwrites: bool = False


class Link(NamedTuple):
    """The tensor between two layers of a pipeline, in rows of `pitch` bytes.

    The first layer writes `length` bytes a row from byte `written` on, and elements of type
    `border` fill the rest. The second reads from byte `read` on: `reach` rows for one of its own,
    `stride` apart.
    """

    pitch: Dim
    written: Dim
    length: Dim
    read: Dim
    stride: int
    reach: int
    border: DType | None


class Layer(NamedTuple):
    task: Task
    band: Band


class Chain(NamedTuple):
    """Layers that each read only the one before. `fills` has the value of each link's border."""

    layers: list[Layer]
    links: list[Link]
    fills: list[Address]

    @property
    def inner(self) -> set[Buffer | None]:
        return {band.result.buffer for _, band in self.layers[:-1]}


class Pipeline(NamedTuple):
    """Run a chain `rows` rows at a time, with only a window of each tensor between its layers.

    `starts` has each window's offset in a thread's part of `windows`, then that part's size.
    """

    chain: Chain
    rows: Dim
    windows: Address
    starts: tuple[Dim, ...]


def capacities(links: Sequence[Link], rows: Dim) -> list[Dim]:
    """The rows in each link's window, for this many rows of the last layer."""
    needed = [rows]
    for link in reversed(links):
        needed.append((needed[-1] - 1) * link.stride + link.reach)
    return needed[:0:-1]


class Reserve(NamedTuple):
    """Start a buffer's life. A growing one is made large enough, and loses its contents."""

    buffer: Buffer
    type: TensorType


class Assign(NamedTuple):
    """Set symbols, all at once."""

    sizes: dict[Expr, Dim]


class ReadSizes(NamedTuple):
    targets: tuple[Expr, ...]
    address: Address
    dtype: DType
    out_of_range: Error


class WriteSizes(NamedTuple):
    contents: Shape
    address: Address
    dtype: DType


class Require(NamedTuple):
    """Fail unless the condition, or the boolean at the address, is true."""

    condition: bool | Condition | Address
    failure: Error | Requirement


class Branch(NamedTuple):
    flag: Address | Condition
    then: Block
    otherwise: Block


class Repeat(NamedTuple):
    """Run `condition`, which sets the flag, and then `body` for as long as it is true."""

    condition: Block
    flag: Address
    body: Block
    origin: Origin


class Count(NamedTuple):
    counter: Expr
    steps: Dim
    body: Block


Work: TypeAlias = Task | Move | Pipeline
Statement: TypeAlias = (
    Work | Reserve | Assign | ReadSizes | WriteSizes | Require | Branch | Repeat | Count
)
Block: TypeAlias = list[Statement]


def blocks_of(statement: Statement) -> tuple[Block, ...]:
    match statement:
        case Branch(_, then, otherwise):
            return then, otherwise
        case Repeat(condition, _, body):
            return condition, body
        case Count(_, _, body):
            return (body,)
    return ()


def buffers_of(statement: Statement) -> list[Buffer]:
    """Those that the statement itself touches, not those of its blocks."""
    if isinstance(statement, Reserve):
        return [statement.buffer]
    if isinstance(statement, Pipeline):
        chain, inner = statement.chain, statement.chain.inner
        operands = (address for task, _ in chain.layers for address in task.addresses)
        addresses = statement.windows, *chain.fills, *operands
        return [buffer for buffer, _ in addresses if buffer and buffer not in inner]
    fields = statement.addresses if isinstance(statement, Task) else statement
    return [field.buffer for field in fields if isinstance(field, Address) and field.buffer]


def walk(block: Block) -> Iterator[Statement]:
    for statement in block:
        yield statement
        for inner in blocks_of(statement):
            yield from walk(inner)
