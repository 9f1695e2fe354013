"""The operands and results that an operator takes.

A signature lists operands, then results, each as `element:rank`. A capital letter stands for an
element type, and `types` lists the combinations of those that some profile or extension has. `Tz`
is the type of a zero point for `T`. A rank is a number, `*` for any, or `r`, `r-1` or `2r` for one
that is tied to the others. The rank of a shape is its length. A trailing `...` repeats an operand,
and those that end in `?` are all given or all left out.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ranvier.formats.tosa.elements import BLOCK_SCALED
from ranvier.formats.tosa.module import Name, Operation, invalid

FLOATS = "f16 bf16 f32"
FLOAT8S = "f8E4M3FN f8E5M2"
INTEGERS = "i8 i16 i32 i64"
NUMBERS = f"i32 i64 {FLOATS}"
STORED = f"i1 {INTEGERS} {FLOAT8S} {FLOATS}"
# What the draft's `*_BLOCK_SCALED` operators keep in two tensors.
BLOCK_VALUES = f"f4E2M1FN f6E2M3FN f6E3M2FN {FLOAT8S} mxint8"
BLOCK_SCALE = "f8E8M0FNU"
DRAFT_STORED = f"{BLOCK_SCALED} {BLOCK_VALUES} {BLOCK_SCALE}"

Row = tuple[str, ...]


class Term(NamedTuple):
    """The rank is `scale * r + offset`, or free if `offset` is None."""

    element: str
    scale: int
    offset: int | None
    is_optional: bool = False

    @classmethod
    def parse(cls, text: str) -> Term:
        element, rank = text.rstrip(".?").split(":")
        tied = {"*": (0, None), "r": (1, 0), "r-1": (1, -1), "2r": (2, 0)}
        scale, offset = tied.get(rank) or (0, int(rank))
        return cls(element, scale, offset, text.endswith("?"))


class Signature(NamedTuple):
    """`draft_types` are the combinations that only the 1.1 draft has."""

    operands: tuple[Term, ...]
    results: tuple[Term, ...]
    is_variadic: bool
    types: tuple[Row, ...]
    draft_types: tuple[Row, ...]

    @classmethod
    def parse(cls, text: str, types: str, draft: str) -> Signature:
        operands, results = (tuple(map(Term.parse, side.split())) for side in text.split("->"))
        rows = _rows(types) if types or draft else ((),)
        return cls(operands, results, "..." in text, rows, _rows(draft))

    def terms(self, operation: Operation) -> list[tuple[Name, Term]]:
        """The operation's operands and results, each with its term."""
        operands, results = self.operands, self.results
        if self.is_variadic and operation.operands:
            operands *= len(operation.operands)
        elif len(operation.operands) < len(operands):
            operands = tuple(term for term in operands if not term.is_optional)
            results = tuple(term for term in results if not term.is_optional)
        expect_count(operation, operation.operands, len(operands), "operands")
        expect_count(operation, operation.results, len(results), "results")
        names = operation.operands + operation.results
        return list(zip(names, operands + results, strict=True))


def pairs(*lists: str) -> str:
    """Every combination of one type from each list."""
    first, *others = lists
    if not others:
        return first
    return " ".join(f"{a},{b}" for a in first.split() for b in pairs(*others).split())


def expect_count(operation: Operation, found: Sequence[object], count: int, what: str) -> None:
    if len(found) != count:
        raise invalid(f"there are {len(found)} {what}, but must be {count}", operation.origin)


def _rows(types: str) -> tuple[Row, ...]:
    return tuple(tuple(row.split(",")) for row in types.split())
