"""A TOSA program as its file states it, whether that is a flatbuffer or text."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ranvier.graph.errors import LimitError
from ranvier.graph.lazy import cached_property
from ranvier.graph.limits import MAX_OPERATORS
from ranvier.graph.origin import Origin
from ranvier.graph.types import Array, Quantization

Extents = tuple[int | None, ...]
CONTROL_FLOW = ("cond_if", "while_loop")
ACCESSES = ("variable_read", "variable_write")
VARIABLES = ("variable", *ACCESSES)


class Type(NamedTuple):
    """A declared type. Unknown extents are None, and so is the shape of an unranked tensor.

    `element` is MLIR's name for what is stored, or "shape" for a vector of sizes. A quantized
    element keeps its `spelling`, so that it can be written back.
    """

    element: str
    shape: Extents | None
    quantization: Quantization | None = None
    spelling: str = ""

    @property
    def fixed_shape(self) -> tuple[int, ...] | None:
        known = tuple(n for n in self.shape or () if n is not None)
        return known if known == self.shape else None

    def admits(self, shape: Extents | None) -> bool:
        if self.shape is None or shape is None:
            return True
        pairs = zip(self.shape, shape, strict=False)
        return len(self.shape) == len(shape) and all(None in p or p[0] == p[1] for p in pairs)

    def fits(self, other: Type) -> bool:
        return self.element == other.element and self.admits(other.shape)

    def __str__(self) -> str:
        if self.element == "shape" and self.shape:
            return f"!tosa.shape<{self.shape[0]}>"
        extents = ["*"] if self.shape is None else ["?" if n is None else n for n in self.shape]
        return f"tensor<{''.join(f'{n}x' for n in extents)}{self.spelling or self.element}>"


class Elided(NamedTuple):
    """A constant whose contents were left out of the file."""

    resource: str
    type: Type


@dataclass(eq=False, slots=True)
class Name:
    """A value of the program, or a variable. One with `contents` needs no operator to make it."""

    text: str
    type: Type
    contents: Array | None = None


@dataclass(eq=False, slots=True)
class Operation:
    """`kind` is the name in lower case and without "tosa.". `spellings` has the text of attributes
    that were written in a dictionary."""

    kind: str
    origin: Origin
    operands: tuple[Name, ...] = ()
    results: tuple[Name, ...] = ()
    attributes: dict[str, Any] = field(default_factory=dict)
    regions: tuple[Block, ...] = ()
    spellings: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Block:
    parameters: tuple[Name, ...]
    operations: tuple[Operation, ...]
    results: tuple[Name, ...]

    def walk(self) -> Iterator[Operation]:
        for operation in self.operations:
            yield operation
            for region in operation.regions:
                yield from region.walk()

    @cached_property
    def captured(self) -> tuple[Name, ...]:
        """The values of enclosing blocks that this one reads."""
        read = dict.fromkeys(self.results)
        made = set(self.parameters)
        for operation in self.operations:
            read.update(dict.fromkeys(operation.operands))
            for region in operation.regions:
                read.update(dict.fromkeys(region.captured))
            made.update(operation.results)
        return tuple(name for name in read if name not in made and name.contents is None)


class Function(NamedTuple):
    """An entry point, with the names that callers use and the declared types of its results."""

    body: Block
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    result_types: tuple[Type, ...]
    is_public: bool = True


class Program(NamedTuple):
    """A variable's `contents` are its initial value. `aliases` are definitions from the text,
    which spellings may refer to."""

    functions: dict[str, Function]
    variables: dict[str, Name]
    is_text: bool
    aliases: tuple[str, ...] = ()


class Rules(NamedTuple):
    """What a program may do beyond TOSA 1.0.

    MLIR has conventions of its own, such as -1 for "to the end". Before 1.0 it also let windows
    leave a remainder, and broadcast operands of different ranks.
    """

    is_text: bool
    is_legacy: bool


class Entry(NamedTuple):
    """A function without calls, in the form of TOSA 1.0.

    `outputs` have the names that callers use, and the types that the function declares.
    """

    model: str
    body: Block
    inputs: tuple[str, ...]
    outputs: tuple[Name, ...]
    variables: dict[str, Name]
    rules: Rules


def region_title(operator: str, position: int, outer: str) -> str:
    """What origins call the regions of this operator, which stands in the region `outer`."""
    return f"{operator} {position}" + (f" of {outer}" if outer else "")


def check_operator_count(count: int) -> None:
    if count > MAX_OPERATORS:
        raise LimitError(f"there are over {MAX_OPERATORS:,} operators")
