"""A step as a program: buffers, and statements that launch kernels and steer between them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple, TypeAlias

from ranvier.backends.llvm.family import Family
from ranvier.graph.dims import Condition, Dim, Expr, Shape
from ranvier.graph.errors import Error
from ranvier.graph.facts import Requirement
from ranvier.graph.origin import Origin
from ranvier.graph.types import Array, DType, TensorType


class Storage(Enum):
    # An input or output whose address the caller gives.
    CALLER = "caller"
    CONSTANT = "constant"
    ARENA = "arena"
    # Its size is symbolic, so it is allocated on demand and kept for the next run.
    GROWING = "growing"


@dataclass(eq=False)
class Buffer:
    storage: Storage
    nbytes: int = 0
    # An offset among the constants or in the arena; for the other kinds, a number.
    place: int = 0
    data: Array | None = None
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
    """How a launch walks its tensors, so that a pipeline can run it a few rows at a time.

    Each of `rows` rows is `work` units. It reads `reach` rows of the input, `stride` further for
    each, and writes `length` bytes, `pitch` further for each.
    """

    rows: Dim
    work: Dim
    input_slot: int
    stride: int
    reach: int
    output_slot: int
    pitch: Dim
    length: Dim
    # Whether the rows are whole matrices of a stack, such as attention's heads.
    stacked: bool = False


@dataclass
class Launch:
    """Run a kernel unless `size` is zero. The addresses are its slots from 1 on."""

    kernel: Family
    addresses: list[Address]
    origins: tuple[Origin, ...]
    size: Dim
    # What each of the kernel's symbols stands for.
    sizes: dict[str, Dim] = field(default_factory=dict)
    # A rough time, in a unit that needs no division.
    picoseconds: Dim = 0
    multiply_accumulates: Dim = 0
    bytes_moved: Dim = 0
    # What it means if the kernel raises the fault flag.
    fault: Error | None = None
    band: Band | None = None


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


Statement: TypeAlias = (
    Launch | Reserve | Assign | ReadSizes | WriteSizes | Require | Branch | Repeat | Count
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
    fields = statement.addresses if isinstance(statement, Launch) else statement
    return [field.buffer for field in fields if isinstance(field, Address) and field.buffer]


def walk(block: Block) -> Iterator[Statement]:
    for statement in block:
        yield statement
        for inner in blocks_of(statement):
            yield from walk(inner)
