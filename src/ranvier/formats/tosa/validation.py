"""What can be checked of a module without knowing any shape: counts and element types."""

from __future__ import annotations

import itertools
import reprlib

from ranvier.formats.tosa.elements import BLOCK_SCALED, can_run
from ranvier.formats.tosa.module import (
    CONTROL_FLOW,
    VARIABLES,
    Entry,
    Name,
    Operation,
    Rules,
    invalid,
)
from ranvier.formats.tosa.operators import RULES
from ranvier.formats.tosa.operators.signatures import Row, Signature, expect_count
from ranvier.formats.tosa.operators.table import mistyped
from ranvier.graph.errors import UnsupportedError
from ranvier.graph.origin import Origin

# MLIR's converters use these types wherever a profile has the ones that they widen.
_STAND_FOR = {"i32": ("i8",), "i48": ("i8", "i32"), "i64": ("i8", "i32"), "f64": ("f32",)}
_TAKE_ANY_TYPE_IN_TEXT = ("const", "cast")


def validate(entry: Entry) -> list[UnsupportedError]:
    """Raise if the module is invalid, and return the reasons why a valid one cannot run."""
    obstacles: list[UnsupportedError] = []
    unknown: dict[str, Origin] = {}
    passed: set[tuple[object, ...]] = set()
    for operation in entry.body.walk():
        if operation.kind in CONTROL_FLOW:
            _check_regions(operation)
        elif operation.kind in VARIABLES:
            _check_variable(entry, operation)
        elif operation.kind not in RULES:
            unknown.setdefault(_title(operation), operation.origin)
        else:
            types = [x.type for x in operation.operands + operation.results]
            key = operation.kind, len(operation.operands), len(operation.regions), *types
            if key not in passed:
                obstacles += _check_types(operation, RULES[operation.kind].traits, entry.rules)
                passed.add(key)
    obstacles[:0] = _elements_that_cannot_run(entry)
    if unknown:
        error = UnsupportedError(
            f"only TOSA's own operators can run, and not {', '.join(unknown)}",
            where=next(iter(unknown.values())),
            remedy="convert them to TOSA, or export the model without them",
        )
        obstacles.insert(0, error)
    return obstacles


def _title(operation: Operation) -> str:
    name = operation.attributes.get("operator_name", operation.attributes.get("callee"))
    return operation.origin.operator + (f" {name!r}" if isinstance(name, str) else "")


def _elements_that_cannot_run(entry: Entry) -> list[UnsupportedError]:
    given = [(name, entry.model) for name in (*entry.body.parameters, *entry.variables.values())]
    made = ((name, step.origin) for step in entry.body.walk() for name in step.results)
    found: dict[str, object] = {}
    for name, place in itertools.chain(given, made):
        if not can_run(name.type.element):
            found.setdefault(name.type.spelling or name.type.element, place)
    if not found:
        return []
    cause = f"these types have shapes, but cannot run: {', '.join(found)}"
    remedy = "export the model with the element types of TOSA 1.0"
    return [UnsupportedError(cause, where=next(iter(found.values())), remedy=remedy)]


def _check_regions(operation: Operation) -> None:
    expect_count(operation, operation.regions, 2, "regions")
    if not operation.operands:
        raise invalid("the operator has no operands", operation.origin)
    first, second = operation.regions
    is_loop = operation.kind == "while_loop"
    passed = len(operation.operands) - (not is_loop)
    for region in operation.regions:
        expect_count(operation, region.parameters, passed, "parameters of a region")
    count = len(operation.results)
    expect_count(operation, first.results, 1 if is_loop else count, "results of a region")
    expect_count(operation, second.results, count, "results of a region")
    if is_loop:
        expect_count(operation, operation.results, passed, "results")


def _check_variable(entry: Entry, operation: Operation) -> None:
    if operation.kind == "variable":
        return
    name = operation.attributes.get("name")
    if not isinstance(name, str) or name not in entry.variables:
        raise invalid(f"the variable {reprlib.repr(name)} is not declared", operation.origin)
    reads = operation.kind == "variable_read"
    expect_count(operation, operation.operands, int(not reads), "operands")
    expect_count(operation, operation.results, int(reads), "results")


def _check_types(
    operation: Operation, signature: Signature, rules: Rules
) -> list[UnsupportedError]:
    expect_count(operation, operation.regions, 0, "regions")
    bound: dict[str, Name] = {}
    for name, term in signature.terms(operation):
        wanted = term.element
        if wanted[0].isupper():
            wanted = _signless(bound.setdefault(wanted[0], name))
        if wanted == BLOCK_SCALED and term.element.endswith("z"):
            wanted = "f32"
        if _signless(name) != wanted:
            cause = f"{name.text!r} is a {name.type}, but must be of {wanted}"
            raise invalid(cause, operation.origin)
        if name.type.element != "shape" and 0 in (name.type.shape or ()):
            raise invalid(f"{name.text!r} is a {name.type}, which is empty", operation.origin)
    row = tuple(map(_signless, bound.values()))
    rows = signature.types + (signature.draft_types if rules.is_draft else ())
    if row in rows or (rules.is_text and _is_customary(operation.kind, rows, row)):
        return []
    cause = f"no profile or extension of TOSA has this operator for {', '.join(row)}"
    return [mistyped(cause, operation, rules)]


def _signless(name: Name) -> str:
    return name.type.element.removeprefix("u")


def _is_customary(kind: str, rows: tuple[Row, ...], row: Row) -> bool:
    first, *rest = row
    return kind in _TAKE_ANY_TYPE_IN_TEXT or any(
        (narrow, *others) in rows
        for narrow in _STAND_FOR.get(first, ())
        for others in (rest, [narrow if element == first else element for element in rest])
    )
