"""Reads a module from MLIR text."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

import numpy as np

from ranvier.formats.tosa.mlir.parser import LATER_BLOCKS, Parser
from ranvier.formats.tosa.mlir.scanner import COMMENT, STRING
from ranvier.formats.tosa.mlir.types import FunctionType
from ranvier.formats.tosa.module import (
    ACCESSES,
    FOREIGN,
    VERSIONS,
    Block,
    Elided,
    Function,
    Module,
    Name,
    Operation,
    Text,
    Type,
    check_operator_count,
    unknown_version,
)
from ranvier.graph.errors import ModelError, UnsupportedError
from ranvier.graph.limits import MAX_OPERATORS, MAX_RANK

# The attributes in which converters keep the name of an input or an output.
_NAMING = ("tosa.tensor_name", "ml_module.identifier", "iree.identifier", "onnx.name")
_VERSION = re.compile(r"([0-9]{1,9})\.([0-9]{1,9})")
# The closing quote is optional, so that a string without one is passed over only once.
_ANY_STRING = re.compile(STRING.pattern + "?")
_WITHOUT_SIGNATURE = (
    "return", "tosa.yield", "tosa.cond_if", "tosa.variable", "tensor.cast", "arith.constant",
    "func.func",
)  # fmt: skip
# A signature, or the name of an operator that has none. Starting with a literal makes it fast.
_OPERATOR_MARKS = (
    r":\s*+\(",
    *(rf"{name}(?<![\w%@#!^$-]{name})" for name in map(re.escape, _WITHOUT_SIGNATURE)),
)


class _Symbol(NamedTuple):
    """`table` numbers the module, of those nested in the file, that the name belongs to."""

    table: int
    name: str


def read_text(data: bytes, name: str) -> Module:
    # Bytes that are not UTF-8, and a byte-order mark, are kept so that they can be written back.
    text = str(data, "utf-8", "surrogateescape")
    check_operator_count(_operators_at_least(text))
    parser = Parser(text, name)
    parser.accept("\ufeff")
    titles: dict[str, dict[_Symbol, str]] = {"func": {}, "variable": {}}
    taken: set[tuple[str, str]] = set()
    functions: dict[_Symbol, Function] = {}
    variables: dict[str, Name] = {}
    obstacles: list[UnsupportedError] = []
    for table, operation in _declarations(parser.file(), 0, itertools.count(1)):
        if operation.kind == "module":
            obstacles += _unknown_versions(operation)
            continue
        title = operation.attributes.get("sym_name", operation.attributes.get("name"))
        if not isinstance(title, str):
            raise ModelError("a function or a variable must have a name", where=operation.origin)
        symbol = _Symbol(table, title)
        if symbol in titles[operation.kind]:
            raise ModelError(f"@{title} is defined twice", where=operation.origin)
        if (operation.kind, title) in taken:
            title = f"{table}::{title}"
        taken.add((operation.kind, title))
        titles[operation.kind][symbol] = title
        if operation.kind == "variable":
            variables[title] = _variable(title, operation, obstacles)
        elif not _is_external(operation):
            functions[symbol] = _function(operation, parser.notes)
    _link(functions, titles["func"], titles["variable"])
    by_title = {titles["func"][symbol]: function for symbol, function in functions.items()}
    return Module(by_title, variables, parser.notes, obstacles=tuple(obstacles))


def _operators_at_least(text: str) -> int:
    """Parsing up to the limit takes seconds. Counting the marks that operators leave does not."""
    # Nearly every operator has a colon or a brace, so most texts need no closer look.
    if sum(map(text.count, ":{}")) <= MAX_OPERATORS:
        return 0
    code, count = COMMENT.sub("", _ANY_STRING.sub('""', text)), 0
    for mark in _OPERATOR_MARKS:
        count += len(re.findall(mark, code))
        if count > MAX_OPERATORS:
            break
    return count


def _declarations(
    operations: Sequence[Operation], table: int, numbers: Iterator[int]
) -> Iterator[tuple[int, Operation]]:
    """The modules, functions and variables, wherever they stand, each with its table."""
    for operation in operations:
        if operation.kind in ("module", "func", "variable"):
            yield table, operation
        for region in operation.regions:
            inner = next(numbers) if operation.kind in ("module", FOREIGN) else table
            yield from _declarations(region.operations, inner, numbers)


def _link(
    functions: dict[_Symbol, Function], callees: dict[_Symbol, str], variables: dict[_Symbol, str]
) -> None:
    """Name what is used by its title. A call that cannot be expanded becomes a foreign operator."""
    calls: dict[_Symbol, list[tuple[Operation, _Symbol]]] = {symbol: [] for symbol in functions}
    for caller, function in functions.items():
        for operation in function.body.walk():
            name = operation.attributes.get("callee" if operation.kind == "call" else "name")
            if not isinstance(name, str):
                continue
            symbol = _Symbol(caller.table, name)
            if operation.kind in ACCESSES:
                operation.attributes["name"] = variables.get(symbol, name)
            elif operation.kind == "call" and symbol in callees:
                operation.attributes["callee"] = callees[symbol]
                calls[caller].append((operation, symbol))
    needs = {caller: {callee for _, callee in made} for caller, made in calls.items()}
    expandable = _free_of_cycles(needs) & functions.keys()
    for call, callee in itertools.chain.from_iterable(calls.values()):
        if callee not in expandable:
            call.kind = FOREIGN


def _free_of_cycles(needs: dict[_Symbol, set[_Symbol]]) -> set[_Symbol]:
    sorter, found = TopologicalSorter(needs), set[_Symbol]()
    with suppress(CycleError):
        sorter.prepare()
    while ready := sorter.get_ready():
        found.update(ready)
        sorter.done(*ready)
    return found


def _unknown_versions(module: Operation) -> Iterator[UnsupportedError]:
    target = module.attributes.get("tosa.target_env")
    stated = target.get("specification_version") if isinstance(target, dict) else None
    for version in (stated, module.attributes.get("tosa.fbs_version")):
        found = _VERSION.match(version) if isinstance(version, str) else None
        if found and (int(found[1]), int(found[2])) > VERSIONS[-1]:
            yield unknown_version(found[0])


def _is_external(function: Operation) -> bool:
    """In the generic syntax such a function has an empty region, although its type is not empty."""
    if not function.regions:
        return True
    body, type = function.regions[0], function.attributes.get("function_type")
    is_empty = not (body.parameters or body.operations or body.results)
    return is_empty and isinstance(type, FunctionType) and bool(type.operands or type.results)


def _function(operation: Operation, text: Text) -> Function:
    body, attributes = operation.regions[0], operation.attributes
    type = attributes.get("function_type", attributes.get("type"))
    last = body.operations[-1] if body.operations else None
    if isinstance(type, FunctionType) and last and last.kind == LATER_BLOCKS:
        last.results = tuple(Name("", each) for each in type.results)
        body = Block(body.parameters, body.operations, last.results)
    if not isinstance(type, FunctionType) or len(type.results) != len(body.results):
        raise ModelError(
            f"the function returns {len(body.results)} values, which is not what its type says",
            where=operation.origin,
        )
    if body.captured:
        raise ModelError(f"%{body.captured[0].text} is not defined here", where=operation.origin)
    entry, visibility = attributes.get("tf.entry_function"), attributes.get("sym_visibility")
    listed = entry if isinstance(entry, dict) else {}
    inputs = [parameter.text for parameter in body.parameters]
    outputs = [f"output{i}" for i in range(len(body.results))]
    titles = _port_names(outputs, listed.get("outputs"), attributes.get("res_attrs"))
    results = tuple(map(Name, titles, type.results))
    if type.operands and len(type.operands) != len(body.parameters):
        raise ModelError("the function's type does not list its parameters", where=operation.origin)
    text.mention(type.start, type.spans, body.parameters[: len(type.operands)] + results)
    return Function(
        body,
        _port_names(inputs, listed.get("inputs"), attributes.get("arg_attrs")),
        results,
        is_public=not isinstance(visibility, str) or visibility == "public",
    )


def _port_names(defaults: list[str], listed: Any, annotations: Any) -> tuple[str, ...]:
    names = listed.split(",") if isinstance(listed, str) and listed else defaults
    names = list(names if len(names) == len(defaults) else defaults)
    for i, annotation in enumerate(annotations if isinstance(annotations, list) else ()):
        if isinstance(annotation, dict) and i < len(names):
            given = (annotation.get(key) for key in _NAMING)
            names[i] = next((name for name in given if isinstance(name, str)), names[i])
    return tuple(names if len(set(names)) == len(names) else defaults)


def _variable(symbol: str, operation: Operation, obstacles: list[UnsupportedError]) -> Name:
    type, shape = operation.attributes.get("type"), operation.attributes.get("var_shape")
    type = Type(type, None) if isinstance(type, str) else type
    if not isinstance(type, Type):
        raise ModelError("a variable must have a type", where=operation.origin)
    if isinstance(shape, np.ndarray) and shape.ndim == 1 and shape.dtype.kind == "i":
        # One extent too many is enough for lowering to refuse the rank.
        extents = shape[: MAX_RANK + 1].tolist()
        type = type._replace(is_tensor=True, shape=tuple(n if n >= 0 else None for n in extents))
    initial = operation.attributes.get("initial_value")
    if isinstance(initial, Elided):
        cause = "the variable's initial value is not in the file, or cannot run"
        obstacles.append(UnsupportedError(cause, where=operation.origin))
        initial = None
    if initial is not None and not isinstance(initial, np.ndarray):
        raise ModelError("the variable's initial value is not a constant", where=operation.origin)
    return Name(symbol, type, initial)
