"""The table of operators, and what a lowering may ask about the place where one is used.

A signature lists operands, then results, each as `element:rank`. A capital letter stands for an
element type, and `types` lists the combinations of those that some profile or extension has. A rank
is a number, `*` for any, or `r`, `r-1` or `2r` for one that is tied to the others. The rank of a
shape is its length. A trailing `...` repeats an operand.
"""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from ranvier.formats.tosa.elements import dtype_of
from ranvier.formats.tosa.program import Name, Operation, Rules
from ranvier.graph.builder import Builder
from ranvier.graph.dims import Condition, Dim, Shape
from ranvier.graph.errors import ModelError, UnsupportedError
from ranvier.graph.limits import MAX_EXTENT
from ranvier.graph.types import DType, i64
from ranvier.ops.tensor import Tensor

FLOATS = "f16 bf16 f32"
FLOAT8S = "f8E4M3FN f8E5M2"
INTEGERS = "i8 i16 i32 i64"
NUMBERS = f"i32 i64 {FLOATS}"
STORED = f"i1 {INTEGERS} {FLOAT8S} {FLOATS}"

Lower = TypeVar("Lower", bound=Callable[..., "Tensor | Sequence[Tensor]"])


class Term(NamedTuple):
    """The rank is `scale * r + offset`, or free if `offset` is None."""

    element: str
    scale: int
    offset: int | None

    @classmethod
    def parse(cls, text: str) -> Term:
        element, rank = text.removesuffix("...").split(":")
        tied = {"*": (0, None), "r": (1, 0), "r-1": (1, -1), "2r": (2, 0)}
        return cls(element, *(tied.get(rank) or (0, int(rank))))


class Operator(NamedTuple):
    lower: Callable[..., Tensor | Sequence[Tensor]]
    operands: tuple[Term, ...]
    results: tuple[Term, ...]
    is_variadic: bool
    types: tuple[tuple[str, ...], ...]

    def terms(self, operation: Operation) -> list[tuple[Name, Term]]:
        """The operation's operands and results, each with its term."""
        operands = self.operands
        if self.is_variadic and operation.operands:
            operands *= len(operation.operands)
        expect_count(operation, operation.operands, len(operands), "operands")
        expect_count(operation, operation.results, len(self.results), "results")
        names = operation.operands + operation.results
        return list(zip(names, operands + self.results, strict=True))


OPERATORS: dict[str, Operator] = {}


def operator(kind: str, signature: str, types: str = "") -> Callable[[Lower], Lower]:
    """Register a lowering, which takes a `Site` and then the operands."""
    operands, results = (tuple(map(Term.parse, side.split())) for side in signature.split("->"))
    rows = tuple(tuple(row.split(",")) for row in types.split()) or ((),)

    def register(lower: Lower) -> Lower:
        OPERATORS[kind] = Operator(lower, operands, results, "..." in signature, rows)
        return lower

    return register


def pairs(these: str, those: str) -> str:
    """Every combination of two lists of types."""
    return " ".join(f"{a},{b}" for a in these.split() for b in those.split())


def invalid(cause: str, where: object = "") -> ModelError:
    return ModelError(cause, where=where, remedy="correct the operator, or export the model again")


def expect_count(operation: Operation, found: Sequence[object], count: int, what: str) -> None:
    if len(found) != count:
        raise invalid(f"there are {len(found)} {what}, but must be {count}", operation.origin)


def mistyped(cause: str, operation: Operation, rules: Rules) -> UnsupportedError:
    """Element types that no profile has. MLIR infers shapes all the same, so in text we do too."""
    if not rules.is_text:
        raise invalid(cause, operation.origin)
    remedy = "cast the operands to types that TOSA has"
    return UnsupportedError(cause, where=operation.origin, remedy=remedy)


@dataclass(slots=True)
class Site:
    """`shortfalls`, if given, collects what would stop a run, so that shapes can be inferred past
    it."""

    builder: Builder
    operation: Operation
    rules: Rules
    shortfalls: list[UnsupportedError] | None

    @property
    def result_element(self) -> str:
        return self.operation.results[0].type.element

    @property
    def result_dtype(self) -> DType:
        return dtype_of(self.result_element)

    def require(self, *conditions: bool | Condition, because: str) -> None:
        self.builder.facts.require(*conditions, because=because)

    def equal(self, a: Dim, b: Dim, *, because: str) -> Dim:
        return self.builder.facts.equal(a, b, because=because)

    def cannot_run(self, error: UnsupportedError) -> None:
        error.where = error.where or str(self.operation.origin)
        if self.shortfalls is None:
            raise error
        self.shortfalls.append(error)

    def sizes(self, shape: Tensor) -> Shape:
        return self.builder.read_sizes(shape.value)

    def shape(self, sizes: Sequence[Dim]) -> Tensor:
        return Tensor(self.builder, self.builder.sizes(sizes, i64))

    def integer(self, name: str) -> int:
        value: int = self._attribute(name, "a 32-bit integer", _is_integer)
        return value

    def integers(self, name: str, count: int, least: int = -MAX_EXTENT) -> tuple[int, ...]:
        def fits(value: Any) -> bool:
            return isinstance(value, list) and len(value) == count and all(map(_is_integer, value))

        values = tuple(self._attribute(name, f"{count} integers", fits))
        if min(values, default=least) < least:
            raise invalid(f"{name} must be at least {least}, but is {list(values)}")
        return values

    def number(self, name: str) -> float:
        value: float = self._attribute(name, "a number", lambda v: type(v) in (int, float))
        return value

    def flag(self, name: str, default: bool | None = False) -> bool:
        return bool(self._attribute(name, "true or false", lambda v: isinstance(v, int), default))

    def choice(self, name: str, options: Sequence[str], default: str | None = None) -> str:
        def fits(value: Any) -> bool:
            return isinstance(value, str) and value in options

        return str(self._attribute(name, " or ".join(options), fits, default))

    def axis(self, x: Tensor) -> int:
        axis = self.integer("axis")
        x.type.expect_axis(axis)
        return axis

    def _attribute(
        self, name: str, wanted: str, fits: Callable[[Any], bool], default: object = None
    ) -> Any:
        value = self.operation.attributes.get(name, default)
        if value is None:
            raise invalid(f"the attribute {name} is missing")
        if not fits(value):
            raise invalid(f"{name} must be {wanted}, but is {reprlib.repr(value)}")
        return value


def _is_integer(value: Any) -> bool:
    return type(value) is int and abs(value) <= MAX_EXTENT
