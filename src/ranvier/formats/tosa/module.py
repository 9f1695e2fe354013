"""A TOSA module: a parsed file, whether that is a flatbuffer or text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ranvier.graph.errors import LimitError, ModelError, UnsupportedError
from ranvier.graph.lazy import cached_property
from ranvier.graph.limits import MAX_OPERATORS
from ranvier.graph.origin import Origin
from ranvier.graph.types import Array, Quantization

Extents = tuple[int | None, ...]
CONTROL_FLOW = ("cond_if", "while_loop")
ACCESSES = ("variable_read", "variable_write")
VARIABLES = ("variable", *ACCESSES)
# The kind of every operator that is not TOSA's, and the element of every type that is not.
FOREIGN = "foreign"
VERSIONS = ((1, 0), (1, 1))


class Type(NamedTuple):
    """A declared type. Unknown extents are None, and so is the shape of an unranked tensor.

    `element` is MLIR's name for what is stored, or "shape" for a vector of sizes. `spelling` is
    what follows the extents in the text, if that is more than the name. A type that is no tensor,
    such as `index` or a `memref`, counts as a scalar.
    """

    element: str
    shape: Extents | None
    quantization: Quantization | None = None
    spelling: str = ""
    is_tensor: bool = True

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
        if not self.is_tensor:
            return self.spelling or self.element
        extents = ["*"] if self.shape is None else ["?" if n is None else n for n in self.shape]
        return f"tensor<{''.join(f'{n}x' for n in extents)}{self.spelling or self.element}>"


class Listed(list[Any]):
    """An attribute in square brackets, which is how text from before 1.0 writes an array."""


class Elided(NamedTuple):
    """A constant whose contents were left out of the file, or are of a type that cannot run."""

    resource: str
    type: Type


@dataclass(eq=False, slots=True)
class Name:
    """A value of the module, or a variable. One with `contents` needs no operator to make it.

    Where a call is expanded, each value of the callee has a copy that knows its `original`.
    """

    text: str
    type: Type
    contents: Array | None = None
    original: Name | None = None


@dataclass(eq=False, slots=True)
class Operation:
    """`kind` is the name in lower case and without "tosa."."""

    kind: str
    origin: Origin
    operands: tuple[Name, ...] = ()
    results: tuple[Name, ...] = ()
    attributes: dict[str, Any] = field(default_factory=dict)
    regions: tuple[Block, ...] = ()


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
    """An entry point, with the names that callers use. `outputs` have the declared types."""

    body: Block
    inputs: tuple[str, ...]
    outputs: tuple[Name, ...]
    is_public: bool = True


class Mention(NamedTuple):
    """The text states the types of these values. Their spans are counted from `start`."""

    start: int
    spans: Sequence[tuple[int, int]]
    names: Sequence[Name]


@dataclass
class Text:
    """A module's text, and what the parser saw that bears on editing its types."""

    characters: str
    mentions: list[Mention] = field(default_factory=list)
    # Values whose types cannot be edited, and pairs for which the text has only one type.
    fixed: set[Name] = field(default_factory=set)
    twins: list[tuple[Name, Name]] = field(default_factory=list)
    # How often each symbol is referred to.
    references: Counter[str] = field(default_factory=Counter)

    def mention(self, start: int, spans: Sequence[tuple[int, int]], names: Sequence[Name]) -> None:
        """Types that have no spans stand in an alias, which others may share."""
        if spans:
            self.mentions.append(Mention(start, spans, names))
        else:
            self.fixed.update(names)


class Module(NamedTuple):
    """A variable's `contents` are its initial value. With `obstacles`, no function can run."""

    functions: dict[str, Function]
    variables: dict[str, Name]
    text: Text | None = None
    is_draft: bool = True
    obstacles: tuple[UnsupportedError, ...] = ()


class Rules(NamedTuple):
    """What a module may do beyond TOSA 1.0.

    MLIR has conventions of its own, such as -1 for "to the end". Before 1.0 it also let windows
    leave a remainder, and broadcast operands of different ranks.
    """

    is_text: bool
    is_legacy: bool
    is_draft: bool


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


def invalid(cause: str, where: object = "") -> ModelError:
    return ModelError(cause, where=where, remedy="correct the operator, or export the model again")


def unknown_version(version: str) -> UnsupportedError:
    return UnsupportedError(
        f"this is TOSA {version}, but Ranvier knows only 1.0 and the 1.1 draft",
        remedy="export the model for TOSA 1.0, or try a newer Ranvier",
    )


def check_operator_count(count: int) -> None:
    if count > MAX_OPERATORS:
        raise LimitError(f"there are over {MAX_OPERATORS:,} operators")
